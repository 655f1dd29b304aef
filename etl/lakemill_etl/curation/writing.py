"""Writing the files of `curated`. Those whose rows all stay are kept, and only the text of other rows is moved."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.errors import LakemillError
from lakemill_etl.curation import rules
from lakemill_etl.curation.plan import CurationPlan
from lakemill_etl.curation.redaction import redact
from lakemill_etl.spark.jobs import Addressed
from lakemill_etl.tables.parts import PartFile, gathered, read_part, write_part
from lakemill_etl.tables.schemas import SCHEMAS

_MOST_FILES = 8  # at this many files of one source, split and range, the small ones are merged
_BATCH_BYTES = 32 << 20
_FROM_RAW = pa.schema(column for column in SCHEMAS["curated"] if column.name != "split")


def reusable(plan: CurationPlan, bucket: int, kept: pa.Table) -> tuple[list[PartFile], np.ndarray]:
    """Find the earlier files that hold only rows of `kept`, and mark the rows that they hold."""
    present, found = np.zeros(len(kept), bool), []
    for part, file in plan.earlier:
        low, high = (int(doc_id[:8], 16) * plan.ranges >> 32 for doc_id in part.id_range or ("0" * 8, "f" * 8))
        if low == high and low * plan.buckets // plan.ranges == bucket:
            try:
                rows = pa.concat_tables(read_part(file, ["doc_id", "key", "origin", "source", "split", "metadata"]))
            except LakemillError:
                continue
            found.append((part, low, _identities(rules.with_metadata_id(rows))))
    if not found:
        return [], present
    places = pc.index_in(pa.concat_arrays([rows for _, _, rows in found]), _identities(kept)).fill_null(-1).to_numpy()
    whole = defaultdict(list)
    for (part, number, _), mine in zip(found, np.split(places, np.cumsum([len(f[2]) for f in found])), strict=False):
        if len(np.unique(mine[mine >= 0])) == part.rows == len(mine):
            whole[part.partition, number].append((part, mine))
    parts = []
    for files in whole.values():
        files.sort(key=lambda file: -file[0].rows)
        for part, mine in files[:1] if len(files) >= _MOST_FILES else files:
            if not present[mine].any():
                present[mine] = True
                parts.append(part)
    return parts, present


def fetch(plan: CurationPlan, buckets: int, tables: list[pa.Table]) -> Addressed:
    """Read the wanted rows of `raw` with their text, and send each to the task that writes its range."""
    files = rules.grouped(wanted := pa.concat_tables(tables), wanted["file"].to_numpy()) if tables else ()
    pieces = (rows for number, wanted in files for rows in _wanted_rows(plan, number, wanted.sort_by("row")))
    for rows in gathered(pieces, _BATCH_BYTES):
        if plan.settings.redact_pii:
            rows = rows.set_column(rows.schema.get_field_index("text"), "text", redact(rows["text"]))
        ranges = rules.range_of(rules.nodes_of(rows["doc_id"]), plan.ranges)
        yield from rules.grouped(rows.combine_chunks(), ranges % np.uint64(buckets))


def write(plan: CurationPlan, _bucket: int, tables: list[pa.Table]) -> list[PartFile]:
    if not tables:
        return []
    rows = pa.concat_tables(tables).combine_chunks()
    order = pc.sort_indices(rows, [(name, "ascending") for name in ("source", "split", "doc_id", "origin")])
    places = rows.select(["source", "split"]).append_column("index", pa.array(np.arange(len(rows))))
    places = places.append_column("range", pa.array(rules.range_of(rules.nodes_of(rows["doc_id"]), plan.ranges)))
    files = places.take(order).group_by(["source", "split", "range"], use_threads=False).aggregate([("index", "list")])
    parts = []
    for source, split, members in zip(files["source"], files["split"], files["index_list"], strict=True):
        partition = source.as_py(), split.as_py()
        parts += write_part(plan.folders["curated"], rows.take(members.values), SCHEMAS["curated"], partition)
    return parts


def _wanted_rows(plan: CurationPlan, number: int, wanted: pa.Table) -> list[pa.Table]:
    numbers, start, found = wanted["row"].to_numpy(), 0, []
    for rows in read_part(plan.raw[number], _FROM_RAW.names):
        first, last = np.searchsorted(numbers, [start, start + len(rows)])
        chosen = rows if last - first == len(rows) else rows.take(numbers[first:last] - start)
        found.append(chosen.cast(_FROM_RAW).append_column("split", wanted["split"][first:last]))
        start += len(rows)
        if last == len(numbers):
            break
    return found


def _identities(rows: pa.Table) -> pa.Array:
    key = pc.binary_join_element_wise("=", rows["key"], "").fill_null("")
    columns = [rows[name] for name in ("doc_id", "source", "split", "origin", "metadata_id")]
    return pc.binary_join_element_wise(*columns, key, "\0").combine_chunks()
