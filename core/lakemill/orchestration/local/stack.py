"""A real Airflow and the MLflow UI on this machine's loopback interface, for one pipeline."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from secrets import token_urlsafe

import httpx

from lakemill import extras
from lakemill.errors import LakemillError, UsageError
from lakemill.orchestration.airflow.rest import AirflowApi, AirflowUnreachable, Login
from lakemill.orchestration.local.supervisor import Supervisor
from lakemill.registry.connection import MODEL_TRAINING_VIEW, Connection
from lakemill.registry.model_records import model_record_files
from lakemill.storage.home import Home
from lakemill.storage.leases import Lease, live_holder

_HOST, _USER = "127.0.0.1", "admin"
_SECONDS_TO_START = 600
_DAG_FILE = '''"""The Airflow DAG file that `lakemill up` writes."""

import json
import os

from lakemill.orchestration.airflow import build_dags

globals().update(build_dags(**json.loads(os.environ["LAKEMILL_UP"])))
'''


@dataclass(frozen=True)
class Addresses:
    airflow: Login
    mlflow_url: str
    models_url: str
    logs: Path


def local_login(home: Home) -> Login | None:
    """Return the login of the Airflow that `lakemill up` is running for this pipeline, if it is running."""
    folder = _folder(home)
    if live_holder(home.locate(str(folder / "up.json"))) is None or not (folder / "url").exists():
        return None
    return Login((folder / "url").read_text(), _USER, _secrets(folder / "passwords.json", _USER)[_USER])


def serve(
    home: Home,
    config: Path,
    overrides: list[str],
    airflow_port: int,
    mlflow_port: int,
    ready: Callable[[Addresses], None],
) -> None:
    """Run until interrupted, calling `ready` once both servers answer and the DAGs are loaded."""
    extras.require("airflow")
    extras.require("serving")
    folder, connection = _folder(home), Connection(home)
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    with Lease(home.locate(str(folder / "up.json")), f"`lakemill up` for {home.config.name}", wait=False):
        (folder / "url").unlink(missing_ok=True)
        _check_ports(airflow_port, None if connection.is_server else mlflow_port)
        login = Login(f"http://{_HOST}:{airflow_port}", _USER, _secrets(folder / "passwords.json", _USER)[_USER])
        mlflow_url = str(connection.ui_url) if connection.is_server else f"http://{_HOST}:{mlflow_port}"
        (folder / "dags").mkdir(exist_ok=True)
        (folder / "dags" / "lakemill_dags.py").write_text(_DAG_FILE)
        connection.set_environment()
        dags = {"configs": str(config.absolute()), "overrides": [*overrides, f"mlflow.ui_url={json.dumps(mlflow_url)}"]}
        environment = _environment(folder, airflow_port) | {
            "LAKEMILL_UP": json.dumps(dags),
            "MLFLOW_BACKEND_STORE_URI": connection.uri,  # not an argument, where other users could read its password
        }
        with Supervisor(folder / "servers", environment) as servers:
            _start(servers, connection, mlflow_port)
            deadline = time.monotonic() + _SECONDS_TO_START
            api = AirflowApi(login)
            servers.watch(until=lambda: _is_ready(api, connection, mlflow_url) or time.monotonic() > deadline)
            if time.monotonic() > deadline:
                raise LakemillError(
                    f"Airflow and MLflow did not come up in time. See the logs in {folder / 'servers'}."
                )
            (folder / "url").write_text(login.url)
            ready(Addresses(login, mlflow_url, _models_url(home, mlflow_url), folder / "servers"))
            servers.watch()


def _models_url(home: Home, mlflow_url: str) -> str:
    """Link to the pipeline's versions, or while it has none, to the list where they will appear."""
    model = f"/{home.config.name}" if model_record_files(home) else ""
    return f"{mlflow_url}/#/models{model}?{MODEL_TRAINING_VIEW}"


def _start(servers: Supervisor, connection: Connection, mlflow_port: int) -> None:
    airflow = [sys.executable, "-m", "airflow"]
    if not connection.is_server:
        connection.experiment_id()  # creates the database safely, which the server would not
        options = ["--workers=1", "--no-serve-artifacts", f"--default-artifact-root={connection.artifact_root}"]
        options.append("--app-name=lakemill")
        servers.start(
            "mlflow", [sys.executable, "-m", "mlflow", "server", f"--host={_HOST}", f"--port={mlflow_port}", *options]
        )
    servers.run("airflow-migrate", [*airflow, "db", "migrate"])
    servers.start("airflow-api-server", [*airflow, "api-server"])
    servers.start("airflow-scheduler", [*airflow, "scheduler", "--skip-serve-logs"])  # that server listens everywhere
    servers.start("airflow-dag-processor", [*airflow, "dag-processor"])


def _is_ready(api: AirflowApi, connection: Connection, mlflow_url: str) -> bool:
    with suppress(AirflowUnreachable, httpx.TransportError):
        if not connection.is_server:
            httpx.get(f"{mlflow_url}/health", trust_env=False)
        health = httpx.get(f"{api.url}/api/v2/monitor/health", trust_env=False).json()
        dag = api.dag(f"{connection.home.config.name}_retrain")
        return health["scheduler"]["status"] == "healthy" and dag is not None and not dag["is_stale"]
    return False


def _environment(folder: Path, port: int) -> dict[str, str]:
    keys = _secrets(folder / "keys.json", "jwt", "api")
    settings = {
        "API__HOST": _HOST,
        "API__PORT": str(port),
        "API__BASE_URL": f"http://{_HOST}:{port}",
        "API__WORKERS": "1",
        "API__SECRET_KEY": keys["api"],
        "API_AUTH__JWT_SECRET": keys["jwt"],
        "CORE__EXECUTOR": "LocalExecutor",
        "CORE__PARALLELISM": "4",
        "CORE__LOAD_EXAMPLES": "False",
        "CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
        "CORE__SIMPLE_AUTH_MANAGER_USERS": f"{_USER}:admin",
        "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "False",
        "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(folder / "passwords.json"),
    }
    # Settings meant for another Airflow must not reach this one, least of all its database.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    return inherited | {
        **{f"AIRFLOW__{name}": value for name, value in settings.items()},
        "AIRFLOW_HOME": str(folder),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "NO_PROXY": ",".join(filter(None, [_HOST, inherited.get("NO_PROXY")])),
    }


def _check_ports(airflow: int, mlflow: int | None) -> None:
    if airflow == mlflow:
        raise UsageError(f"Airflow and MLflow cannot share port {airflow}. Change --airflow-port or --mlflow-port.")
    for flag, port in (("--airflow-port", airflow), ("--mlflow-port", mlflow)):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((_HOST, port or 0))
            except OSError as error:
                raise UsageError(
                    f"Port {port} is taken ({error.strerror}). Free it, or choose another with {flag}."
                ) from None


def _secrets(file: Path, *names: str) -> dict[str, str]:
    """Read Airflow's password and keys, first generating them into a file that only this user can read."""
    if not file.exists() or not file.stat().st_size:
        file.touch(0o600)
        file.write_text(json.dumps({name: token_urlsafe(18 if name == _USER else 64) for name in names}))
    return json.loads(file.read_text())


def _folder(home: Home) -> Path:
    return Path(home.airflow.uri)
