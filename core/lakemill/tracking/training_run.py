"""The MLflow run of one training job: found by its model id, so that every attempt adds to the same one."""

import json
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self

from lakemill import secrets
from lakemill.artifacts import Checkpoint, Curated, Tokenized
from lakemill.hashing import digest
from lakemill.stage import StageContext
from lakemill.tracking.connection import Connection

log = logging.getLogger(__name__)

MODEL_ID_TAG = "lakemill.model_id"
CHECKPOINT_TAG = "checkpoint."
_BATCH = 100  # MLflow's limit for the params or tags in one request; for metrics it is ten times that
_SECONDS_BETWEEN_SENDS, _SECONDS_AFTER_FAILURE = 2.0, 20.0

StepMetrics = tuple[int, Mapping[str, float]]


class TrainingRun:
    """Every write is idempotent: what MLflow already holds is not sent again."""

    def __init__(self, connection: Connection, context: StageContext, model_id: str) -> None:
        self._connection = connection
        self._steps_held: dict[str, set[int]] = {}
        self.experiment_id = connection.experiment_id()
        with connection.client() as client:
            found = client.search_runs([self.experiment_id], f"tags.`{MODEL_ID_TAG}` = '{model_id}'", max_results=1)
            tags = {MODEL_ID_TAG: model_id, "lakemill.run_id": context.run_id, "mlflow.source.name": "lakemill"}
            run = found[0] if found else client.create_run(self.experiment_id, tags=tags, run_name=context.run_id[:200])
        self.id, self.artifact_uri = run.info.run_id, run.info.artifact_uri
        self._log_params(context, known=set(run.data.params))
        self._log_inputs(context)

    def log_metrics(self, rows: Iterable[StepMetrics]) -> None:
        from mlflow.entities import Metric

        now, fresh = int(time.time() * 1000), []
        with self._connection.client() as client:
            for step, values in rows:
                for key, value in values.items():
                    if key not in self._steps_held:
                        self._steps_held[key] = {metric.step for metric in client.get_metric_history(self.id, key)}
                    if value is not None and step not in self._steps_held[key]:
                        self._steps_held[key].add(step)
                        fresh.append(Metric(key, float(value), now, step))
            for batch in _batches(fresh, 10 * _BATCH):
                client.log_batch(self.id, metrics=batch)

    def log_checkpoints(self, checkpoints: Iterable[Checkpoint], *, only: bool = False) -> None:
        tags = {f"{CHECKPOINT_TAG}{checkpoint.step}": checkpoint.uri for checkpoint in checkpoints}
        with self._connection.client() as client:
            for key, uri in tags.items():
                client.set_tag(self.id, key, uri)
            for key in client.get_run(self.id).data.tags if only else ():
                if key.startswith(CHECKPOINT_TAG) and key not in tags:
                    client.delete_tag(self.id, key)

    def set_status(self, status: str) -> None:
        with self._connection.client() as client:
            if status == "RUNNING":
                client.update_run(self.id, status)
            else:
                client.set_terminated(self.id, status)

    def _log_params(self, context: StageContext, known: set[str]) -> None:
        from mlflow.entities import Param

        config = context.config
        values = config.recipe() | {"train": config.train.plain(), "parallel": config.parallel.plain()}
        values["parent_version"] = context.parent.version if context.parent else None
        values["retrain"] = {"mode": config.retrain.mode, "replay": config.retrain.replay if context.parent else None}
        # Params cannot change, so a run that resumes on another layout keeps its first.
        params = [Param(key, value) for key, value in _flatten(secrets.hide(values), "") if key not in known]
        with self._connection.client() as client:
            for batch in _batches(params, _BATCH):
                client.log_batch(self.id, params=batch)

    def _log_inputs(self, context: StageContext) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        curated = context.upstream["curate"].read(Curated)
        shards = context.upstream["tokenize"].read(Tokenized).shards
        snapshot = {"table": curated.table, "snapshot_id": str(curated.snapshot_id)}
        tokens = {"uri": shards[0].prefix.rpartition("/")[0] if shards else None}
        sizes = {"shards": len(shards), "tokens": sum(shard.tokens for shard in shards)}
        datasets = {
            "catalog": (curated.table, str(curated.snapshot_id), "iceberg", snapshot, {"num_rows": curated.kept}),
            "training": (
                f"{context.config.name}.shards",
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
        with self._connection.client() as client:
            client.log_inputs(self.id, inputs)


class TrainingTracker:
    """Sends a job's progress from a thread, so that a slow or absent MLflow never holds training up.

    Whatever could not be sent is in the job's metrics file, from which `register` sends it.
    """

    def __init__(self, context: StageContext) -> None:
        self._context = context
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
        connection = Connection(self._context.home)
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
                self._run = TrainingRun(connection, self._context, self._context.work_id)
                self._run.set_status("RUNNING")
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
