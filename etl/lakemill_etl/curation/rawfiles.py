"""A file of `raw` as curation's tasks see it: its rows without their text, and its cached columns."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from lakemill.storage import Location
from lakemill_etl.curation import rules
from lakemill_etl.curation.annotators.annotations import Annotations, FileCache
from lakemill_etl.tables.parts import below, read_part
from lakemill_etl.tables.schemas import SCHEMAS

SCAN_BYTES = 8 << 20  # of compressed files, for one task

_WITHOUT_TEXT = pa.schema(column for column in SCHEMAS["raw"] if column.name not in ("text", "field_sizes"))


@dataclass(frozen=True)
class RawFile:
    number: int
    source: str
    location: Location
    size: int
    cached: Location  # how the names of its cache files begin
    ends: Mapping[str, int] | None  # topics: the offset of each partition at which this curation stops
    keyed: bool  # its messages replace earlier ones
    is_chat: bool = False

    def rows(self) -> pa.Table:
        """Read all rows, each with its `file` and `row` number and a `reason`, which only tombstones have yet."""
        rows = pa.concat_tables(read_part(self.location, _WITHOUT_TEXT.names)).cast(_WITHOUT_TEXT)
        rows = rules.with_metadata_id(rows).append_column("file", pa.array(np.full(len(rows), self.number, np.int32)))
        rows = rows.append_column("row", pa.array(np.arange(len(rows), dtype=np.int32)))
        rows = rows.append_column("reason", pa.nulls(len(rows), pa.string()))
        return rules.drop(rows, rows["tombstone"].to_numpy(), "tombstone")

    def arrived(self, rows: pa.Table) -> pa.Table:
        """Leave out the messages that came after this run's ingestion."""
        return rows if self.ends is None else below(rows, self.ends)

    def annotations(self, doc_ids: pa.ChunkedArray) -> Annotations:
        return Annotations(partial(read_part, self.location), len(doc_ids), self.cache(doc_ids), self.is_chat)

    def cache(self, doc_ids: pa.ChunkedArray) -> FileCache:
        return FileCache(self.cached, hashlib.sha256(rules.id_bytes(doc_ids)).hexdigest())


def in_groups(files: Iterable[tuple[RawFile, float]]) -> Iterator[list[RawFile]]:
    """Divide files among tasks, given the share of a full scan's work that each needs."""
    group, size = [], 0.0
    for file, share in files:
        group.append(file)
        if (size := size + file.size * share) >= SCAN_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
