"""Real servers on loopback: MinIO, Postgres, moto (for Glue) and a Spark standalone cluster."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import httpx

from lakemill_etl.spark.java import find_java
from support.processes import free_port, server, wait_for

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def program(name):
    found = shutil.which(name, path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")
    assert found, f"{name} is not on PATH or in {TOOLS}. Install it with: make services"
    return found


@contextmanager
def minio(folder):
    """Yields the endpoint's URL."""
    port = free_port()
    environment = os.environ | {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    command = [program("minio"), "server", folder / "minio", "--address", f"127.0.0.1:{port}"]
    with server([*command, "--certs-dir", folder / "certs"], port, folder / "minio.log", env=environment):
        url = f"http://127.0.0.1:{port}"
        wait_for(lambda: httpx.get(f"{url}/minio/health/cluster", trust_env=False).is_success, "MinIO")
        yield url


def new_bucket(endpoint_url):
    name = f"test-{uuid.uuid4().hex[:12]}"
    boto3.client("s3", endpoint_url=endpoint_url).create_bucket(Bucket=name)
    return f"s3://{name}"


@contextmanager
def moto(folder):
    port = free_port()
    with server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], port, folder / "moto.log"):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def postgres(folder):
    """Yields a URI with a password in it."""
    import psycopg2

    def answers():
        with suppress(psycopg2.OperationalError):
            return psycopg2.connect(uri).close() or True

    port, password = free_port(), "catalog-password"
    uri = f"postgresql://lakemill:{password}@127.0.0.1:{port}/postgres"
    with tempfile.TemporaryDirectory() as scratch:  # not `folder`, which another user could not enter
        user = {"cwd": scratch} | ({"user": "nobody"} if os.getuid() == 0 else {})  # Postgres refuses to run as root
        if "user" in user:
            shutil.chown(scratch, "nobody")
        Path(scratch, "password").write_text(password)
        initialize = [program("initdb"), "-D", "data", "-U", "lakemill", "-A", "md5", "--pwfile", "password", "-N"]
        subprocess.run(initialize, check=True, capture_output=True, **user)
        command = [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with server(command, port, folder / "postgres.log", **user) as process:
            wait_for(answers, "Postgres")
            try:
                yield uri
            finally:
                process.send_signal(signal.SIGINT)  # a kill would leave its shared memory behind
                process.wait()


@contextmanager
def spark_cluster(folder):
    """A master and one worker. Yields the master's URL; executors' logs go under `folder`/work."""
    import pyspark

    home, port, worker_port = Path(pyspark.__file__).parent, free_port(), free_port()
    environment = os.environ | {
        "SPARK_HOME": str(home),
        "JAVA_HOME": str(find_java().home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_DAEMON_JAVA_OPTS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Dspark.master.rest.enabled=false",
    }

    def daemon(kind, port, *arguments):
        command = [home / "bin" / "spark-class", f"org.apache.spark.deploy.{kind.lower()}.{kind}", *arguments]
        addresses = ["--host", "127.0.0.1", "--port", port, "--webui-port", "0"]
        return server([*command[:2], *addresses, *command[2:]], port, folder / f"{kind}.log", env=environment)

    url = f"spark://127.0.0.1:{port}"
    with daemon("Master", port), daemon("Worker", worker_port, "--cores", "2", "--work-dir", folder / "work", url):
        yield url
