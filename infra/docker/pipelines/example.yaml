# A pipeline for the services of ../compose.yaml, by their names there. Every config in this folder gets its DAGs.
name: example
home: s3://lakemill/home
sources:
  - {name: docs, path: s3://lake}
  - name: feed
    kafka: {bootstrap_servers: "kafka:19092", topic: docs}
catalog: {type: postgres, uri: "postgresql://lakemill:${LAKEMILL_PASSWORD}@postgres:5432/lakemill"}
mlflow: {tracking_uri: "http://mlflow:5000", ui_url: "http://localhost:5000"}
airflow: {url: "http://airflow:8080", username: admin, password: "${LAKEMILL_PASSWORD}"}
