"""One pipeline's whole config."""

from collections import Counter
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from lakemill.config.curation import PLAIN_TEMPLATE, Curate, Tokenizer
from lakemill.config.deployment import Aws, Cluster, Kubernetes
from lakemill.config.evaluation import Evaluate, Gate
from lakemill.config.operations import S3, Airflow, Keep, Mlflow, Retrain
from lakemill.config.quality import FEWEST_EXAMPLES, Quality
from lakemill.config.section import Name, Place, Section
from lakemill.config.serving import Serve, Sync
from lakemill.config.sources import Catalog, Ingest, Source, Spark
from lakemill.config.training import Model, Parallel, Train


class Config(Section):
    name: Name
    """Names the DAGs, the catalog namespace, the MLflow experiment and the registered model. Up to 64 letters, digits,
    `_` and `-`, starting with a letter or a digit."""
    home: Place = ".lakemill"
    """Where [everything is stored](architecture.md#what-is-stored): a folder, or `s3://bucket/prefix`."""
    sources: list[Source] = Field(min_length=1)
    """Where documents come from. Each source has exactly one of `path`, `kafka`, `iceberg` and `indexed`. See
    [Ingesting files](ingestion.md)."""
    ingest: Ingest = Ingest()
    """The limits on what is ingested, and how often a topic's rows are committed. See
    [Rejects](ingestion.md#rejects)."""
    curate: Curate = Curate()
    """Filters, deduplication, decontamination, redaction and the held-out split. See [Curation](curation.md)."""
    tokenizer: Tokenizer = Tokenizer()
    """The tokenizer to fit or to use. See [The tokenizer](curation.md#the-tokenizer)."""
    model: Model = Model()
    """The shape of a new model, or a pretrained one to start from. See [Training](training.md)."""
    train: Train = Train()
    """The optimizer, the batch, checkpoints and devices. [Some keys](training.md#what-starts-a-new-run) change the
    model, and the others only how it is computed."""
    parallel: Parallel = Parallel()
    """The [layout of ranks](training.md#parallel-layouts). A run has `tensor × context × data × pipeline` of them."""
    evaluate: Evaluate = Evaluate()
    """How a trained model is [scored](evaluation.md)."""
    retrain: Retrain = Retrain()
    """When and how models are [retrained](operations.md#retraining)."""
    gate: Gate = Gate()
    """What a version must show to become the champion. See [The gate](gate.md)."""
    keep: Keep = Keep()
    """What [`gc`](operations.md#freeing-storage) keeps."""
    catalog: Catalog = Catalog()
    """The Iceberg [catalog](storage.md#catalogs) that holds the tables."""
    spark: Spark = Spark()
    """Where [Spark](storage.md#spark) runs."""
    s3: S3 = S3()
    """How [S3](storage.md#s3) is reached. Credentials come from boto3's usual places."""
    mlflow: Mlflow = Mlflow()
    """The MLflow that holds runs and the [registry](registry.md)."""
    airflow: Airflow = Airflow()
    """A remote Airflow, and the [DAGs'](operations.md#the-dags) timeouts and alerts."""
    serve: Serve = Serve()
    """The limits of the [HTTP server](serving.md). A key that is left unset is read from `LAKEMILL_SERVE_<KEY>`."""
    sync: Sync = Sync()
    """[Pushing weights](serving.md#weight-sync) from a training run to a server. None of these keys makes a run
    retrain."""
    cluster: Cluster = Cluster()
    """The image and the training nodes, on [AWS](aws.md) and [Kubernetes](kubernetes.md)."""
    aws: Aws = Aws()
    """The [AWS](aws.md) stack."""
    kubernetes: Kubernetes = Kubernetes()
    """The [Kubernetes](kubernetes.md) cluster."""

    @field_validator("sources")
    @classmethod
    def _names_differ(cls, sources: list[Source]) -> list[Source]:
        name, count = Counter(source.name.lower() for source in sources).most_common(1)[0]
        if count > 1:
            raise ValueError(f'has {count} sources named "{name}"; give each its own name')
        return sources

    @model_validator(mode="after")
    def _quality_has_a_teacher(self) -> Self:
        settings = {f"sources[{n}].curate": self.curation_of(source) for n, source in enumerate(self.sources)}
        for key, each in ({"curate": self.curate} | settings).items():
            if isinstance(each.quality, Quality) and not each.quality.has_teacher:
                raise ValueError(f"{key}.quality needs good, a file of at least {FEWEST_EXAMPLES} examples, or a model")
        return self

    @model_validator(mode="after")
    def _phases_name_sources(self) -> Self:
        names = [source.name for source in self.sources]
        for number, phase in enumerate(self.train.phases):
            if unknown := [name for name in phase.weights or () if name not in names]:
                raise ValueError(
                    f'train.phases[{number}].weights names "{unknown[0]}", which is no source. Use: {", ".join(names)}'
                )
        return self

    @model_validator(mode="after")
    def _template_has_a_tokenizer(self) -> Self:
        if self.tokenizer.chat_template and self.fits_tokenizer:
            raise ValueError(
                "tokenizer.chat_template is for a pretrained tokenizer, and a fitted one gets its own. Remove it"
            )
        return self

    @property
    def fits_tokenizer(self) -> bool:
        return not (self.tokenizer.from_ or self.model.from_)

    @property
    def chat_sources(self) -> list[str]:
        return sorted(source.name for source in self.sources if source.kind == "chat")

    @property
    def masks_documents(self) -> bool:
        """Whether training keeps some documents of a sequence apart."""
        return bool(self.chat_sources) if self.train.mask_documents == "auto" else self.train.mask_documents

    def curation_of(self, source: Source) -> Curate:
        return source.curate.applied_to(self.curate, conversations=source.kind == "chat")

    def curation_places(self) -> dict[str, str]:
        """List the files and folders that curation and tokenizing read, other than sources and a tokenizer, by key."""
        found = {f"curate.{key}": place for key, place in self.curate.places().items()}
        for number, source in enumerate(self.sources):
            found |= {f"sources[{number}].curate.{key}": place for key, place in source.curate.places().items()}
        if (template := self.tokenizer.chat_template) and template != PLAIN_TEMPLATE:
            found["tokenizer.chat_template"] = template
        return found

    def recipe(self) -> dict[str, Any]:
        """The settings that change the trained model, whatever the data. Newer keys at their defaults are absent."""
        own = {source.name: source.curate.hashed() for source in self.sources if source.curate.overrides()}
        markers = {"turn_markers": True} if self.chat_sources and self.fits_tokenizer else {}
        return {
            "weights": {source.name: source.weight for source in self.sources},
            "curate": self.curate.hashed() | ({"sources": own} if own else {}),
            "tokenizer": self.tokenizer.hashed(exclude={"max_lost_share"}) | markers,
            "model": self.model.hashed(),
            "train": self.train.recipe(),
        }
