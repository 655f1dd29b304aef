"""The stage graph. It is declared once, here; the local runner and the orchestrators only render it."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from lakemill.errors import UsageError


@dataclass(frozen=True)
class Stage:
    name: str
    module: str  # follows the contract in lakemill.stage
    after: tuple[str, ...]
    doc: str
    timeout: timedelta
    retries: int = 2
    resources: Literal["small", "spark", "accelerator"] = "small"
    cached: bool = False


STAGES = (
    Stage(
        "prepare",
        "lakemill.prepare",
        after=(),
        doc="Checks the config, sources and layout, and pins the file listing, Kafka offsets and champion for the run.",
        timeout=timedelta(minutes=30),
    ),
    Stage(
        "ingest_lake",
        "lakemill_etl.stages.ingest_lake",
        after=("prepare",),
        doc="Reads new and changed files into the `raw` and `rejects` tables.",
        timeout=timedelta(hours=12),
        resources="spark",
    ),
    Stage(
        "ingest_stream",
        "lakemill_etl.stages.ingest_stream",
        after=("prepare",),
        doc="Reads Kafka topics, up to the pinned offsets, into the `raw` and `rejects` tables.",
        timeout=timedelta(hours=12),
    ),
    Stage(
        "curate",
        "lakemill_etl.stages.curate",
        after=("ingest_lake", "ingest_stream"),
        doc="Filters, removes duplicates and holds documents out, into the `curated` and `dropped` tables.",
        timeout=timedelta(hours=12),
        resources="spark",
        cached=True,
    ),
    Stage(
        "fit_tokenizer",
        "lakemill_etl.stages.fit_tokenizer",
        after=("curate",),
        doc="Fits a byte-level BPE tokenizer once, or takes the configured one.",
        timeout=timedelta(hours=4),
        resources="spark",
        cached=True,
    ),
    Stage(
        "tokenize",
        "lakemill_etl.stages.tokenize",
        after=("fit_tokenizer",),
        doc="Writes Megatron `.bin`/`.idx` shards for each source and split.",
        timeout=timedelta(hours=12),
        resources="spark",
        cached=True,
    ),
    Stage(
        "train",
        "lakemill_training.stage",
        after=("tokenize",),
        doc="Trains the model and exports a Hugging Face folder. A retry resumes from the last checkpoint.",
        timeout=timedelta(days=14),
        retries=5,
        resources="accelerator",
        cached=True,
    ),
    Stage(
        "evaluate",
        "lakemill_serving.stages.evaluate",
        after=("train",),
        doc="Scores the export in bits per byte on the held-out documents.",
        timeout=timedelta(hours=6),
        resources="accelerator",
        cached=True,
    ),
    Stage(
        "register",
        "lakemill_serving.stages.register",
        after=("evaluate",),
        doc="Registers the export as a model version in MLflow. A retry adds no second version.",
        timeout=timedelta(hours=2),
        retries=5,
    ),
    Stage(
        "promote",
        "lakemill_serving.stages.promote",
        after=("register",),
        doc="Scores the version against the champion, and moves the `champion` alias if it is better.",
        timeout=timedelta(hours=6),
        resources="accelerator",
    ),
)


def stage_named(name: str) -> Stage:
    for stage in STAGES:
        if stage.name == name:
            return stage
    raise UsageError(f'There is no stage "{name}". The stages are: {", ".join(stage.name for stage in STAGES)}.')


def stages_until(name: str | None) -> tuple[Stage, ...]:
    return STAGES[: STAGES.index(stage_named(name)) + 1] if name else STAGES


def ancestors(stage: Stage) -> list[Stage]:
    names = set(stage.after)
    for other in reversed(STAGES):
        if other.name in names:
            names.update(other.after)
    return [other for other in STAGES if other.name in names]
