"""The settings and files that every task of one curation is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lakemill.config.curation import Curate
from lakemill.storage import Location
from lakemill_etl.tables.parts import PartFile


@dataclass(frozen=True)
class CurationPlan:
    settings: Curate
    ranges: int  # how many equal ranges of doc_id there are, a power of two: no curated file spans two
    buckets: int  # how many groups the rows are judged in, without text, a power of two: each covers whole ranges
    raw: list[Location]  # rows refer to these by number
    earlier: list[tuple[PartFile, Location]]  # the curated files that may be kept
    folders: Mapping[str, Location]  # for curated, dropped and history
    chosen: Mapping[str, str] = field(
        default_factory=dict
    )  # the new split of each doc_id that `fill_empty_splits` moves
