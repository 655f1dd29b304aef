"""The MLflow run of one training job: found by its model id, so that every attempt adds to the same one."""

import json
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from lakemill import secrets
from lakemill.progress import RUN_URL_HEADING
from lakemill.registry.connection import Connection
from lakemill.registry.registry import MODEL_ID_TAG
from lakemill.storage.artifacts import Checkpoint, Curated, Tokenized
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.variants import Variant

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

CHECKPOINT_TAG = "checkpoint."
_BATCH = 100  # MLflow's limit for the params or tags in one request; for metrics it is ten times that
_SECONDS_BETWEEN_SENDS, _SECONDS_AFTER_FAILURE = 2.0, 20.0

StepMetrics = tuple[int, Mapping[str, float]]


@dataclass(frozen=True)
class Provenance:
    """Which model is being trained, by which run, and from what."""

    model_id: str
    run_id: str
    parent_version: int | None
    curated: Curated
    tokenized: Tokenized
    variant: Variant | None = None

    def identifying_tag(self) -> tuple[str, str]:
        """A variant has an MLflow run of its own, even if production trains the same model."""
        if self.variant is None:
            return MODEL_ID_TAG, self.model_id
        experiment = self.variant.experiment
        return "lakemill.variant_id", digest(
            [self.variant.name, self.model_id, experiment and experiment.mlflow_run_id]
        )

    def tags(self) -> dict[str, str]:
        tags = dict([self.identifying_tag()]) | {"lakemill.run_id": self.run_id, "mlflow.source.name": "lakemill"}
        if self.variant:
            tags["lakemill.variant"] = self.variant.name
        if self.variant and self.variant.experiment:
            tags["mlflow.parentRunId"] = self.variant.experiment.mlflow_run_id
        return tags


class TrainingRun:
    """A model's run in MLflow. Every write is idempotent: what MLflow already holds is not sent again."""

    def __init__(self, connection: Connection, provenance: Provenance) -> None:
        self._connection = connection
        self._steps_held: dict[str, set[int]] = {}
        self.experiment_id = connection.experiment_id()
        query = "tags.`{}` = '{}'".format(*provenance.identifying_tag())
        name = provenance.variant.name if provenance.variant else provenance.run_id[:200]
        run = connection.find_or_create(
            lambda client: next(iter(client.search_runs([self.experiment_id], query, max_results=1)), None),
            lambda client: client.create_run(self.experiment_id, tags=provenance.tags(), run_name=name),
        )
        self.id, self.artifact_uri = run.info.run_id, run.info.artifact_uri
        self._log_params(provenance.parent_version, known=set(run.data.params))
        self._log_inputs(provenance.curated, provenance.tokenized)

    def log_metrics(self, rows: Iterable[StepMetrics]) -> None:
        from mlflow.entities import Metric

        # One timestamp, so that MLflow knows a repeated request's points. After a failure, it is asked what arrived.
        now, fresh = int(time.time() * 1000), []
        held, self._steps_held = self._steps_held, {}
        with self._connection.client() as client:
            for step, values in rows:
                for key, value in values.items():
                    if key not in held:
                        held[key] = {metric.step for metric in client.get_metric_history(self.id, key)}
                    if value is not None and step not in held[key]:
                        held[key].add(step)
                        fresh.append(Metric(key, float(value), now, step))
            for batch in _batches(fresh, 10 * _BATCH):
                client.log_batch(self.id, metrics=batch)
        self._steps_held = held

    def log_checkpoints(self, checkpoints: Iterable[Checkpoint], *, only: bool = False) -> None:
        tags = {f"{CHECKPOINT_TAG}{checkpoint.step}": checkpoint.uri for checkpoint in checkpoints}
        with self._connection.client() as client:
            for key, uri in tags.items():
                client.set_tag(self.id, key, uri)
            stored = client.get_run(self.id).data.tags if only else ()
        for key in stored:
            if key.startswith(CHECKPOINT_TAG) and key not in tags:
                self._connection.delete_run_tag(self.id, key)

    def set_status(self, status: str) -> None:
        with self._connection.client() as client:
            if status == "RUNNING":
                client.update_run(self.id, status)
            else:
                client.set_terminated(self.id, status)

    def _log_params(self, parent_version: int | None, known: set[str]) -> None:
        from mlflow.entities import Param

        config = self._connection.home.config
        values = config.recipe() | {"train": config.train.plain(), "parallel": config.parallel.plain()}
        values["parent_version"] = parent_version
        values["retrain"] = {"mode": config.retrain.mode, "replay": config.retrain.replay if parent_version else None}
        # Params cannot change, so a run that resumes on another layout keeps its first.
        params = [Param(key, value) for key, value in _flatten(secrets.hide(values), "") if key not in known]
        with self._connection.client() as client:
            for batch in _batches(params, _BATCH):
                client.log_batch(self.id, params=batch)

    def _log_inputs(self, curated: Curated, tokenized: Tokenized) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        shards = tokenized.shards
        snapshot = {"table": curated.table, "snapshot_id": str(curated.snapshot_id)}
        tokens = {"uri": shards[0].prefix.rpartition("/")[0] if shards else None}
        sizes = {"shards": len(shards), "tokens": sum(shard.tokens for shard in shards)}
        datasets = {
            "catalog": (curated.table, str(curated.snapshot_id), "iceberg", snapshot, {"num_rows": curated.kept}),
            "training": (
                f"{self._connection.home.config.name}.shards",
                digest([s.content_id for s in shards]),
                "megatron",
                tokens,
                sizes,
            ),
        }
        inputs = [
            DatasetInput(
                Dataset(name, version, kind, json.dumps(source), profile=json.dumps(profile)),
                [InputTag("mlflow.data.context", role)],
            )
            for role, (name, version, kind, source, profile) in datasets.items()
        ]
        wanted = {(each.dataset.name, each.dataset.digest) for each in inputs}

        def logged(client: "MlflowClient") -> bool:
            stored = run.inputs.dataset_inputs if (run := client.get_run(self.id)).inputs else []
            return wanted <= {(each.dataset.name, each.dataset.digest) for each in stored}

        self._connection.ensure(logged, lambda client: client.log_inputs(self.id, inputs))


class TrainingTracker:
    """Sends a job's progress from a thread, so that a slow or absent MLflow never holds training up.

    Whatever could not be sent is in the job's metrics file, from which `register` sends it.
    """

    def __init__(self, home: Home, provenance: Provenance) -> None:
        self._home, self._provenance = home, provenance
        self._metrics: list[StepMetrics] = []
        self._checkpoints: list[Checkpoint] = []
        self._run: TrainingRun | None = None
        self._final_status: str | None = None
        self._ended = threading.Event()
        self._warned = False
        self._thread = threading.Thread(target=self._keep_sending, name="mlflow", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._final_status = "FAILED" if error else "FINISHED"
        self._ended.set()
        self._thread.join()

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        self._metrics.append((step, {key: value for key, value in values.items() if key != "step"}))

    def checkpoint(self, step: int, uri: str) -> None:
        self._checkpoints.append(Checkpoint(step=step, uri=uri))

    def _keep_sending(self) -> None:
        connection = Connection(self._home)
        while True:
            last = self._ended.is_set()
            sent = self._send(connection, self._final_status if last else None)
            if last:
                return
            self._ended.wait(_SECONDS_BETWEEN_SENDS if sent else _SECONDS_AFTER_FAILURE)

    def _send(self, connection: Connection, status: str | None) -> bool:
        metrics, checkpoints = self._metrics[:], self._checkpoints[:]
        try:
            if self._run is None:
                self._run = TrainingRun(connection, self._provenance)
                self._run.set_status("RUNNING")
                if url := connection.run_url(self._run.id):
                    log.info("%s%s", RUN_URL_HEADING, url)
            self._run.log_metrics(metrics)
            self._run.log_checkpoints(checkpoints)
            if status:
                self._run.set_status(status)
        except Exception as error:
            self._run = None  # so that the next try asks MLflow what arrived
            if not self._warned:
                log.warning("Metrics are kept, to be sent to MLflow later. %s", secrets.scrub(str(error)))
            self._warned = True
            return False
        del self._metrics[: len(metrics)], self._checkpoints[: len(checkpoints)]
        return True


def _flatten(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}")
    elif value is not None:
        yield key.lstrip("."), str(value)


def _batches(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
