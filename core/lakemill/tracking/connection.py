"""Reaching MLflow. It takes seconds to import, so nothing here imports it before it is needed."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from lakemill import secrets
from lakemill.errors import LakemillError, UsageError
from lakemill.home import Home

if TYPE_CHECKING:
    from mlflow import MlflowClient

# MLflow's own retries keep a call to a dead server waiting for minutes.
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


class RegistryUnreachable(LakemillError):
    pass


class Connection:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._database = Path(home.local_state) / "mlflow" / "mlflow.db"
        self.uri = home.config.mlflow.tracking_uri or f"sqlite:///{quote(str(self._database), safe='/ ')}"

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    @property
    def is_unborn(self) -> bool:
        """The default database does not exist yet, so it holds nothing."""
        return not self.home.config.mlflow.tracking_uri and not self._database.exists()

    @property
    def artifact_root(self) -> str:
        root = self.home.root / "mlflow" / "artifacts"
        return Path(root.uri).as_uri() if root.is_local else root.uri

    @property
    def ui_url(self) -> str | None:
        url = self.home.config.mlflow.ui_url or (self.uri if self.is_server else None)
        return secrets.without_login(url).rstrip("/") if url else None

    @contextmanager
    def client(self) -> Iterator["MlflowClient"]:
        self.set_environment()
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import OperationalError

        try:
            yield self._client
        except (MlflowException, OperationalError) as error:
            raise self._explain(error) from error

    def set_environment(self) -> None:
        s3 = self.home.config.s3
        reach_s3 = {"MLFLOW_S3_ENDPOINT_URL": s3.endpoint_url, "AWS_DEFAULT_REGION": s3.region}
        for name, value in (ENVIRONMENT | reach_s3).items():
            if value is not None:
                os.environ.setdefault(name, value)

    def experiment_id(self) -> str:
        name = self.home.config.name
        with self.client() as client:
            experiment = client.get_experiment_by_name(name)
            if experiment is None:
                managed = self.is_server or self.uri.startswith(("databricks", "arn:"))
                kind = {"mlflow.experimentKind": "custom_model_development"}  # the UI opens on runs, not on traces
                return client.create_experiment(name, None if managed else f"{self.artifact_root}/{name}", kind)
        if experiment.lifecycle_stage != "active":
            raise UsageError(
                f'The MLflow experiment "{name}" is deleted. '
                f"Restore it with: mlflow experiments restore --experiment-id {experiment.experiment_id}"
            )
        return experiment.experiment_id

    @cached_property
    def _client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic", "urllib3"):  # what they would log reaches us as an exception too
            logging.getLogger(name).setLevel(logging.CRITICAL)
        if self.is_unborn:
            self._create_database()
        return MlflowClient(self.uri, self.uri)

    def _create_database(self) -> None:
        """MLflow builds its schema in many steps. Building it aside keeps a crash or a race from leaving half."""
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        self._database.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="lakemill-") as scratch:
            built = Path(scratch) / "mlflow.db"
            SqlAlchemyStore(f"sqlite:///{built}", self.artifact_root).engine.dispose()
            with suppress(FileExistsError):
                self.home.locate(str(self._database)).swap(None, built.read_bytes())

    def _explain(self, error: Exception) -> LakemillError:
        text, uri = secrets.scrub(str(error)), secrets.scrub(self.uri)
        if "disk is full" in text or "No space left" in text:
            return LakemillError(f"The disk that holds {uri} is full. Free some space and run again.")
        if any(words in text for words in ("Max retries exceeded", "timeout exception", "onnection")):
            return RegistryUnreachable(f"MLflow at {uri} does not answer. Check the server and mlflow.tracking_uri.")
        return LakemillError(f"MLflow at {uri} refused: {text[:500]}")
