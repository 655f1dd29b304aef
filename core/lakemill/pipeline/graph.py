"""The stage graph. It is declared once, here; the local runner and the orchestrators only render it."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from lakemill.errors import UsageError

UPKEEP_HEADING = "upkeep: "  # in the summary of `prepare`, before what upkeep did and skipped


@dataclass(frozen=True)
class StageSpec:
    """What is known of a stage without importing it. The orchestrators need nothing more."""

    name: str  # stored in users' homes, so it never changes
    code: str  # `module:Class`, a subclass of `lakemill.pipeline.stage.Stage`
    after: tuple[str, ...]  # the stages that it waits for, all of which stand before it in STAGES
    doc: str
    timeout: timedelta
    retries: int = 2
    # `ingest` stages also make up the ingest DAG. A run with `model` stages is up to date unless one of those ran.
    role: Literal["begin", "ingest", "data", "model"] = "data"
    resources: Literal["small", "spark", "accelerator", "train"] = "small"  # `train`: what its launcher needs
    cached: bool = False  # its class is a CachedStage
    links_to_mlflow: bool = False  # its outputs hold an `mlflow_url`, or its log gives one

    @property
    def begins_run(self) -> bool:
        return self.role == "begin"


STAGES = (
    StageSpec(
        "prepare",
        "lakemill.pipeline.prepare:Prepare",
        after=(),
        doc="Does the upkeep that is due, checks the config, and pins the file listing, Kafka offsets and champion.",
        timeout=timedelta(minutes=30),
        role="begin",
    ),
    StageSpec(
        "ingest_lake",
        "lakemill_etl.stages.ingest_lake:IngestLake",
        after=("prepare",),
        doc="Reads new and changed files into the `raw` and `rejects` tables.",
        timeout=timedelta(hours=12),
        role="ingest",
        resources="spark",
    ),
    StageSpec(
        "ingest_stream",
        "lakemill_etl.stages.ingest_stream:IngestStream",
        after=("prepare",),
        doc="Reads Kafka topics, up to the pinned offsets, into the `raw` and `rejects` tables.",
        timeout=timedelta(hours=12),
        role="ingest",
    ),
    StageSpec(
        "curate",
        "lakemill_etl.stages.curate:CurateDocuments",
        after=("ingest_lake", "ingest_stream"),
        doc="Filters, removes duplicates and holds documents out, into the `curated` and `dropped` tables.",
        timeout=timedelta(hours=12),
        resources="spark",
        cached=True,
    ),
    StageSpec(
        "fit_tokenizer",
        "lakemill_etl.stages.fit_tokenizer:FitTokenizer",
        after=("curate",),
        doc="Fits a byte-level BPE tokenizer once, or takes the configured one.",
        timeout=timedelta(hours=4),
        resources="spark",
        cached=True,
    ),
    StageSpec(
        "tokenize",
        "lakemill_etl.stages.tokenize:Tokenize",
        after=("fit_tokenizer",),
        doc="Writes Megatron `.bin`/`.idx` shards for each source and split.",
        timeout=timedelta(hours=12),
        resources="spark",
        cached=True,
    ),
    StageSpec(
        "train",
        "lakemill_training.stages.train:TrainModel",
        after=("tokenize",),
        doc="Trains the model and exports a Hugging Face folder. A retry resumes from the last checkpoint.",
        timeout=timedelta(days=14),
        retries=5,
        role="model",
        resources="train",
        cached=True,
        links_to_mlflow=True,
    ),
    StageSpec(
        "evaluate",
        "lakemill_serving.stages.evaluate:EvaluateModel",
        after=("train",),
        doc="Scores the export on the held-out documents, the reference text and the tasks.",
        timeout=timedelta(hours=6),
        role="model",
        resources="accelerator",
        cached=True,
    ),
    StageSpec(
        "register",
        "lakemill_serving.stages.register:Register",
        after=("evaluate",),
        doc="Registers the export as a model version in MLflow. A retry adds no second version.",
        timeout=timedelta(hours=2),
        retries=5,
        role="model",
        links_to_mlflow=True,
    ),
    StageSpec(
        "promote",
        "lakemill_serving.stages.promote:Promote",
        after=("register",),
        doc="Compares the version with the champion and the base model, and promotes it if every check passes.",
        timeout=timedelta(hours=6),
        role="model",
        resources="accelerator",
    ),
)


def stage_named(name: str) -> StageSpec:
    for stage in STAGES:
        if stage.name == name:
            return stage
    raise UsageError(f'There is no stage "{name}". The stages are: {", ".join(stage.name for stage in STAGES)}.')


def stages_until(name: str | None) -> tuple[StageSpec, ...]:
    return STAGES[: STAGES.index(stage_named(name)) + 1] if name else STAGES


def ancestors(stage: StageSpec) -> list[StageSpec]:
    """List the stages that one waits for, directly or through others, in the graph's order."""
    names = set(stage.after)
    for other in reversed(STAGES):
        if other.name in names:
            names.update(other.after)
    return [other for other in STAGES if other.name in names]
