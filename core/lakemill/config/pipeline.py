"""One pipeline's whole config."""

from collections import Counter
from typing import Any

from pydantic import Field, field_validator

from lakemill.config.curation import Curate, Tokenizer
from lakemill.config.deployment import Aws, Cluster, Kubernetes
from lakemill.config.operations import S3, Airflow, Evaluate, Gate, Keep, Mlflow, Retrain
from lakemill.config.section import Name, Place, Section
from lakemill.config.serving import Serve, Sync
from lakemill.config.sources import Catalog, Ingest, Source, Spark
from lakemill.config.training import Model, Parallel, Train


class Config(Section):
    name: Name
    home: Place = ".lakemill"
    sources: list[Source] = Field(min_length=1)
    ingest: Ingest = Ingest()
    curate: Curate = Curate()
    tokenizer: Tokenizer = Tokenizer()
    model: Model = Model()
    train: Train = Train()
    parallel: Parallel = Parallel()
    evaluate: Evaluate = Evaluate()
    retrain: Retrain = Retrain()
    gate: Gate = Gate()
    keep: Keep = Keep()
    catalog: Catalog = Catalog()
    spark: Spark = Spark()
    s3: S3 = S3()
    mlflow: Mlflow = Mlflow()
    airflow: Airflow = Airflow()
    serve: Serve = Serve()
    sync: Sync = Sync()
    cluster: Cluster = Cluster()
    aws: Aws = Aws()
    kubernetes: Kubernetes = Kubernetes()

    @field_validator("sources")
    @classmethod
    def _names_differ(cls, sources: list[Source]) -> list[Source]:
        name, count = Counter(source.name.lower() for source in sources).most_common(1)[0]
        if count > 1:
            raise ValueError(f'has {count} sources named "{name}"; give each its own name')
        return sources

    def recipe(self) -> dict[str, Any]:
        """The settings that change the trained model, whatever the data."""
        return {
            "weights": {source.name: source.weight for source in self.sources},
            "curate": self.curate.plain(),
            "tokenizer": self.tokenizer.plain(),
            "model": self.model.plain(),
            "train": self.train.recipe(),
        }
