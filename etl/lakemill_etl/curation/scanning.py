"""Curation's first tasks: they read the rows of `raw`, put facts in place of their text, and send them to buckets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lakemill.errors import LakemillError
from lakemill.storage import Location
from lakemill_etl.curation import rules
from lakemill_etl.curation.annotators.examining import Examiner
from lakemill_etl.curation.plan import CurationPlan
from lakemill_etl.curation.rawfiles import RawFile
from lakemill_etl.curation.split.assignment import HISTORY
from lakemill_etl.spark.jobs import Addressed
from lakemill_etl.tables.parts import gathered, read_part

_BATCH_BYTES = 32 << 20
_SPENT = ["update_key", "timestamp", "tombstone", "bands", "same_as"]  # once updates and duplicates are found

Route = Callable[[pa.Table], Addressed]


@dataclass(frozen=True)
class Scanner:
    examiners: Mapping[str, Examiner]  # by source
    cuts_name: str  # of the cache files in which counting has left the boilerplate

    def rows(self, file: RawFile) -> pa.Table:
        rows, examiner, boilerplate = file.rows(), self.examiners[file.source], None
        annotations = file.annotations(rows["doc_id"])
        if examiner.settings.boilerplate:
            if (stored := file.cache(rows["doc_id"]).read(self.cuts_name)) is None:
                raise LakemillError("The pipeline's cache was deleted during curation. Run it again.")
            boilerplate = stored["cuts"]
        facts = examiner.facts(annotations, boilerplate)
        return file.arrived(pa.table(rows.columns + facts.columns, rows.column_names + facts.column_names))


def scan(scanner: Scanner, route: Route, files: list[RawFile]) -> Addressed:
    for rows in gathered(map(scanner.rows, files), _BATCH_BYTES):
        yield from route(rows)


def scan_history(plan: CurationPlan, file: Location) -> Addressed:
    for rows in gathered(read_part(file), _BATCH_BYTES):
        yield from rules.by_doc_id(rows.cast(HISTORY), plan.buckets)


def after_updates(route: Route, tables: list[pa.Table]) -> Addressed:
    if tables:
        yield from route(rules.drop_replaced(pa.concat_tables(tables)))


def by_doc_id(count: int, rows: pa.Table) -> Addressed:
    return rules.by_doc_id(rows.drop_columns([name for name in _SPENT if name in rows.column_names]), count)


def by_update_key(count: int, rows: pa.Table) -> Addressed:
    return rules.by_update_key(rows, count)


def by_band(count: int, exclude: list[str], rows: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    """Send the keys that duplicates share: their MinHash bands, or else the id that their equal texts would have."""
    live, _ = rules.partition(rules.drop_judged(rules.drop_excluded(rows, exclude)))
    if "bands" in live.column_names:
        keys, nodes = _band_keys(live), rules.nodes_of(live["doc_id"])
        _, first = np.unique(nodes + keys.sum(axis=1), return_index=True)  # copies need to be sent only once
        keys, nodes = keys[first].ravel(), np.repeat(nodes[first], rules.BANDS)
    else:
        live = live.filter(live["same_as"].is_valid())
        same = rules.nodes_of(live["same_as"])  # a document that has this text as it is gets linked as that node
        keys, nodes = np.tile(same, 2), np.concatenate([rules.nodes_of(live["doc_id"]), same])
    if keys.any():
        bands = pa.table({"key": keys, "node": nodes}).filter(keys != 0)
        yield from rules.grouped(bands, rules.range_of(keys[keys != 0], count))


def _band_keys(rows: pa.Table) -> np.ndarray:
    """View the `bands` column as MinHash band keys: [rows, BANDS]."""
    bands, width = rows["bands"].combine_chunks(), rules.BANDS
    return np.frombuffer(bands.buffers()[1] or b"", "<u8", len(bands) * width, 8 * width * bands.offset).reshape(
        -1, width
    )
