# Kafka, S3, Postgres, MLflow and Airflow on one machine, for trying lakemill out. See docs/docker.md.
name: lakemill

x-keys: &keys
  AWS_ACCESS_KEY_ID: lakemill
  AWS_SECRET_ACCESS_KEY: &password ${LAKEMILL_PASSWORD:?is not set. docs/docker.md says how to write .env}
  AWS_DEFAULT_REGION: us-east-1
  AWS_ENDPOINT_URL_S3: http://s3:9000

x-airflow: &airflow
  image: lakemill-compose
  pull_policy: never # the service `setup` builds it
  init: true
  restart: unless-stopped
  environment: &airflow-environment
    <<: *keys
    LAKEMILL_PASSWORD: *password
    LAKEMILL_CONFIGS: /pipelines
    AIRFLOW_HOME: /home/lakemill/airflow
    AIRFLOW__API__BASE_URL: http://localhost:8080
    AIRFLOW__API__SECRET_KEY: &key ${LAKEMILL_AIRFLOW_KEY:?is not set. docs/docker.md says how to write .env}
    AIRFLOW__API_AUTH__JWT_SECRET: *key
    AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION: "False"
    AIRFLOW__CORE__DAGS_FOLDER: /opt/lakemill/dags
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://airflow:8080/execution/
    AIRFLOW__CORE__EXECUTOR: LocalExecutor
    AIRFLOW__CORE__LOAD_EXAMPLES: "False"
    AIRFLOW__CORE__PARALLELISM: "4"
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /home/lakemill/passwords.json
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://lakemill:${LAKEMILL_PASSWORD}@postgres:5432/airflow
  volumes:
    - ./pipelines:/pipelines:ro
    - airflow-logs:/home/lakemill/airflow/logs
  depends_on:
    setup: {condition: service_completed_successfully}

services:
  kafka:
    image: apache/kafka:4.1.1
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      # A client is sent on to the advertised address, which differs between the host and the other containers.
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 30s
      start_period: 2m

  topic:
    image: apache/kafka:4.1.1
    command: /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092 --create --if-not-exists --topic docs
    depends_on:
      kafka: {condition: service_healthy}

  s3:
    build: {context: ../.., dockerfile: infra/docker/Dockerfile, target: s3}
    restart: unless-stopped
    command: minio server /home/mambauser/data --address 0.0.0.0:9000
    environment:
      MINIO_ROOT_USER: lakemill
      MINIO_ROOT_PASSWORD: *password
      MINIO_BROWSER: "off"
      MINIO_CALLHOME_ENABLE: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["s3:/home/mambauser/data"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: lakemill # and a database of that name, for the Iceberg catalog
      POSTGRES_PASSWORD: *password
    configs: [{source: databases, target: /docker-entrypoint-initdb.d/databases.sql}]
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, lakemill] # by TCP, which is closed while it initialises
      interval: 10s
      start_period: 1m

  # Makes the buckets and Airflow's tables.
  setup:
    <<: *airflow
    build: {context: ../.., dockerfile: infra/docker/Dockerfile, target: airflow}
    pull_policy: build
    restart: "no"
    environment:
      <<: *airflow-environment
      AWS_MAX_ATTEMPTS: "10" # the S3 server may still be starting
    configs: [{source: buckets, target: /buckets.py}]
    command: sh -c 'python /buckets.py && airflow db migrate'
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_started}
      topic: {condition: service_completed_successfully}

  mlflow:
    <<: *airflow
    command: mlflow server --host 0.0.0.0 --port 5000 --workers 2 --artifacts-destination s3://mlflow
    environment:
      <<: *keys
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://lakemill:${LAKEMILL_PASSWORD}@postgres:5432/mlflow
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    volumes: []

  airflow:
    <<: *airflow
    command:
      - sh
      - -c
      - |
        printf '{"admin": "%s"}' "$$LAKEMILL_PASSWORD" > "$$AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE"
        exec airflow api-server --host 0.0.0.0 --port 8080
    ports: ["127.0.0.1:8080:8080"]

  # The tasks run here.
  scheduler:
    <<: *airflow
    command: airflow scheduler --skip-serve-logs
    shm_size: 2g
    stop_grace_period: 2m

  dag-processor:
    <<: *airflow
    command: airflow dag-processor

configs:
  databases:
    content: |
      CREATE DATABASE airflow;
      CREATE DATABASE mlflow;
  buckets:
    content: |
      import boto3

      s3 = boto3.client("s3")
      for name in {"lake", "lakemill", "mlflow"} - {each["Name"] for each in s3.list_buckets()["Buckets"]}:
          s3.create_bucket(Bucket=name)

volumes:
  airflow-logs:
  kafka:
  postgres:
  s3:
