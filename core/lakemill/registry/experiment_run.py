"""The MLflow run of an experiment, under which its variants' runs are nested."""

from dataclasses import dataclass
from typing import Any, Self

from lakemill.registry.connection import Connection

_DATA_RUN_TAG = "lakemill.data_run_id"


@dataclass(frozen=True)
class ExperimentRun:
    connection: Connection
    id: str

    @classmethod
    def of(cls, connection: Connection, name: str, data_run: str) -> Self:
        experiment, query = connection.experiment_id(), f"tags.`{_DATA_RUN_TAG}` = '{data_run}'"
        tags = {_DATA_RUN_TAG: data_run, "lakemill.experiment": name, "mlflow.source.name": "lakemill"}
        run = connection.find_or_create(
            lambda client: next(iter(client.search_runs([experiment], query, max_results=1)), None),
            lambda client: client.create_run(experiment, tags=tags, run_name=name),
        )
        return cls(connection, run.info.run_id)

    def log_ranking(self, best: str, bits_per_byte: float, ranking: dict[str, Any], page: str) -> None:
        with self.connection.client() as client:
            client.set_tag(self.id, "best", best)
            client.log_metric(self.id, "bits_per_byte", bits_per_byte)
            client.log_dict(self.id, ranking, "ranking.json")
            client.log_text(self.id, page, "experiment.html")

    def end(self, status: str) -> None:
        with self.connection.client() as client:
            client.set_terminated(self.id, status)
