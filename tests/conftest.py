"""Keeps every test, and every process that a test starts, on this machine."""

import os

from hypothesis import settings

from lakemill.startup import collect_less_often

collect_less_often()
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="lakemill-test",
    AWS_SECRET_ACCESS_KEY="lakemill-test-secret",
    AWS_DEFAULT_REGION="us-east-1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_HTTP_REQUEST_MAX_RETRIES="1",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    MLFLOW_MODEL_CATALOG_URI="",
    OMP_NUM_THREADS="1",  # test files run side by side, and threads that share a core wait for each other
    SPARK_LOCAL_IP="127.0.0.1",
)
for name in ("MLFLOW_TRACKING_URI", "AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
