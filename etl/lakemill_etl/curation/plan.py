"""What every task of one curation knows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lakemill.config.curation import Curate
from lakemill.storage import Location
from lakemill_etl.tables.parts import Part


@dataclass(frozen=True)
class Plan:
    settings: Curate
    ranges: int  # of doc_id, a power of two: no curated file spans two
    buckets: int  # of rows without their text, a power of two: each covers whole ranges
    raw: list[Location]  # rows refer to these by number
    earlier: list[tuple[Part, Location]]  # the curated files that may be kept
    folders: Mapping[str, Location]  # for curated, dropped and history
    chosen: Mapping[str, str] = field(default_factory=dict)  # split.top_up's moves
