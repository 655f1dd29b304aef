"""What makes a run a variant, and how the work that only variants have used is told from production's."""

from typing import Any

from lakemill.storage import Location
from lakemill.storage.artifacts import Record

VARIANT_MARK = "variant"  # an empty file in a work folder


class Membership(Record):
    """What the variants of one experiment have in common, however long it takes."""

    name: str
    data_run: str  # the run that ingested and curated for all of them
    champion: int | None  # when the experiment began
    mlflow_run_id: str


class Variant(Record):
    """A run that is scored, and changes nothing that production uses."""

    name: str
    production: dict[str, Any]  # the config without the variant's overrides, and without its secrets
    parent: str | None = None  # the version or alias to continue from, whatever retrain.mode says
    experiment: Membership | None = None
    reproduces: str | None = None  # the id of a registered model


def mark_work(work: Location, *, of_variant: bool) -> None:
    if of_variant:
        (work / VARIANT_MARK).write_bytes(b"")
    elif is_variants_work(work):
        (work / VARIANT_MARK).delete()


def is_variants_work(work: Location) -> bool:
    """Whether a variant began the work in this folder, and no production run has taken it up since."""
    return (work / VARIANT_MARK).exists()
