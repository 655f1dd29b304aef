"""The Airflow and MLflow servers that `lakemill up` runs on this machine."""
