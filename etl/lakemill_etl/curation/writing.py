"""Writing the files of `curated`. Earlier ones are kept or trimmed, and only the text of other rows is moved."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.errors import LakemillError
from lakemill_etl.curation import rules
from lakemill_etl.curation.cuts import apply_cuts
from lakemill_etl.curation.plan import CurationPlan
from lakemill_etl.curation.redaction import redact
from lakemill_etl.spark.jobs import Addressed
from lakemill_etl.tables.parts import PartFile, PartWriter, gathered, read_part, write_part
from lakemill_etl.tables.schemas import SCHEMAS

_MOST_FILES = 8  # at this many files of one source, split and range, the small ones are merged
_BATCH_BYTES = 32 << 20
_FROM_CURATION = ["split", "text_id", "removed_bytes", "quality"]
_FROM_RAW = pa.schema(column for column in SCHEMAS["curated"] if column.name not in _FROM_CURATION)
_COMPARED = ["doc_id", "key", "origin", "source", "split", "metadata", "text_id", "quality"]

WANTED = ["file", "row", "cuts", *_FROM_CURATION]  # what `fetch` needs to know of a row


@dataclass
class Reuse:
    """What the earlier files give of one bucket's kept rows."""

    present: np.ndarray  # whether each of those rows is in one of the files below
    whole: list[PartFile] = field(default_factory=list)
    trimmed: list[tuple[int, pa.Table]] = field(default_factory=list)  # for `trim`, addressed by the file's number
    trimmed_bytes: int = 0


def reusable(plan: CurationPlan, bucket: int, kept: pa.Table) -> Reuse:
    """Find the earlier files that hold rows of `kept`: to keep as they are, or to write again without the others."""
    reuse, found = Reuse(np.zeros(len(kept), bool)), []
    for number, (part, file) in enumerate(plan.earlier):
        low, high = (int(doc_id[:8], 16) * plan.ranges >> 32 for doc_id in part.id_range or ("0" * 8, "f" * 8))
        if low == high and low * plan.buckets // plan.ranges == bucket:
            with suppress(LakemillError):
                rows = rules.with_metadata_id(pa.concat_tables(read_part(file, _COMPARED)))
                found.append((number, (part.partition, low), _identities(rows)))
    if not found:
        return reuse
    places = pc.index_in(pa.concat_arrays([rows for _, _, rows in found]), _identities(kept)).fill_null(-1).to_numpy()
    useful, sizes = defaultdict(list), kept["size"].to_numpy()
    for (number, group, _), mine in zip(found, np.split(places, np.cumsum([len(f[2]) for f in found])), strict=False):
        staying = mine[mine >= 0]
        if 0 < len(staying) == len(np.unique(staying)) and len(mine) == plan.earlier[number][0].rows:
            useful[group].append((number, staying, mine >= 0))
    for files in useful.values():
        files.sort(key=lambda file: -len(file[1]))
        for number, staying, stays in files[:1] if len(files) >= _MOST_FILES else files:
            if reuse.present[staying].any():
                continue
            reuse.present[staying] = True
            if stays.all():
                reuse.whole.append(plan.earlier[number][0])
            else:
                reuse.trimmed.append((number, pa.table({"earlier": np.full(len(stays), number), "stays": stays})))
                reuse.trimmed_bytes += int(sizes[staying].sum())
    return reuse


def trim(plan: CurationPlan, _bucket: int, tables: list[pa.Table]) -> list[PartFile]:
    """Write earlier files again, with only the rows that stay. Their text crosses no shuffle."""
    parts = []
    for wanted in (table for table in tables if "earlier" in table.column_names):
        (part, file), start = plan.earlier[wanted["earlier"][0].as_py()], 0
        with PartWriter(plan.folders["curated"], SCHEMAS["curated"], part.partition) as writer:
            for rows in read_part(file):
                writer.write(rows.filter(wanted["stays"][start : (start := start + len(rows))]))
        parts += writer.parts
    return parts


def fetch(plan: CurationPlan, buckets: int, tables: list[pa.Table]) -> Addressed:
    """Read the wanted rows of `raw` with their text, and send each to the task that writes its range."""
    files = rules.grouped(wanted, wanted["file"].to_numpy()) if (wanted := rules.having("file", tables)) else ()
    pieces = (rows for number, wanted in files for rows in _wanted_rows(plan, number, wanted.sort_by("row")))
    for rows in gathered(pieces, _BATCH_BYTES):
        if plan.settings.redact_pii:
            rows = _with_text(rows, redact(rows["text"]))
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
        chosen = chosen.cast(_FROM_RAW)
        for name in _FROM_CURATION:
            chosen = chosen.append_column(name, wanted[name][first:last])
        found.append(_with_text(chosen, apply_cuts(chosen["text"], wanted["cuts"][first:last])))
        start += len(rows)
        if last == len(numbers):
            break
    return found


def _with_text(rows: pa.Table, texts: pa.Array | pa.ChunkedArray) -> pa.Table:
    return rows.set_column(rows.schema.get_field_index("text"), "text", texts)


def _identities(rows: pa.Table) -> pa.Array:
    key = pc.binary_join_element_wise("=", rows["key"], "").fill_null("")
    columns = [rows[name] for name in ("doc_id", "source", "split", "origin", "metadata_id")]
    columns += [rows[name].cast(pa.string()).fill_null("") for name in ("text_id", "quality")]
    return pc.binary_join_element_wise(*columns, key, "\0").combine_chunks()
