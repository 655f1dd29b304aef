"""Curation's first tasks: they read the rows of `raw`, put facts in place of their text, and send them to buckets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lakemill.storage import Location
from lakemill_etl.curation import rules
from lakemill_etl.curation.annotators.examining import Examiner, facts_of, stored_band_keys
from lakemill_etl.curation.plan import CurationPlan
from lakemill_etl.curation.split.assignment import HISTORY
from lakemill_etl.spark.jobs import Addressed
from lakemill_etl.tables.parts import below, gathered, read_part
from lakemill_etl.tables.schemas import SCHEMAS

_BATCH_BYTES = 32 << 20
_WITHOUT_TEXT = pa.schema(column for column in SCHEMAS["raw"] if column.name not in ("text", "field_sizes"))
_OF_UPDATES = ["update_key", "timestamp", "tombstone"]

Route = Callable[[pa.Table], Addressed]


@dataclass(frozen=True)
class RawFile:
    number: int
    location: Location
    cached: Location  # where its facts are cached, if they are
    ends: Mapping[str, int] | None  # topics: the offset of each partition at which this curation stops


def scan(examiner: Examiner, route: Route, files: list[RawFile]) -> Addressed:
    for rows in gathered((_rows(examiner, file) for file in files), _BATCH_BYTES):
        yield from route(rows)


def scan_history(plan: CurationPlan, file: Location) -> Addressed:
    for rows in gathered(read_part(file), _BATCH_BYTES):
        yield from rules.by_doc_id(rows.cast(HISTORY), plan.buckets)


def after_updates(route: Route, tables: list[pa.Table]) -> Addressed:
    if tables:
        yield from route(rules.drop_replaced(pa.concat_tables(tables)))


def by_doc_id(count: int, rows: pa.Table) -> Addressed:
    unwanted = [name for name in (*_OF_UPDATES, "bands") if name in rows.column_names]
    return rules.by_doc_id(rows.drop_columns(unwanted), count)


def by_update_key(count: int, rows: pa.Table) -> Addressed:
    return rules.by_update_key(rows, count)


def by_band(count: int, exclude: list[str], rows: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    live, _ = rules.partition(rules.drop_judged(rules.drop_excluded(rows, exclude)))
    if len(live):
        nodes, first = np.unique(rules.nodes_of(live["doc_id"]), return_index=True)
        keys = stored_band_keys(live)[first].ravel()
        bands = pa.table({"key": keys, "node": np.repeat(nodes, rules.BANDS)}).filter(keys != 0)
        yield from rules.grouped(bands, rules.range_of(keys[keys != 0], count))


def _rows(examiner: Examiner, file: RawFile) -> pa.Table:
    rows = pa.concat_tables(read_part(file.location, _WITHOUT_TEXT.names)).cast(_WITHOUT_TEXT)
    rows = rules.with_metadata_id(rows)
    facts = facts_of(examiner, file.location, rows["doc_id"], file.cached)
    columns = dict(zip(rows.column_names + facts.column_names, rows.columns + facts.columns, strict=True))
    place = {"file": np.full(len(rows), file.number, np.int32), "row": np.arange(len(rows), dtype=np.int32)}
    rows = pa.table(columns | place | {"reason": pa.nulls(len(rows), pa.string())})
    rows = rows if file.ends is None else below(rows, file.ends)
    return rules.drop(rows, rows["tombstone"].to_numpy(), "tombstone")
