"""Rewriting a topic's table files: merging the many small ones, and removing rows that are to be read again."""

import math
from collections import defaultdict
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.table import Table

from lakemill_etl.ingestion.ledger import Input
from lakemill_etl.tables.parts import ROW_GROUP_BYTES, Part, PartWriter, below, gathered, read_part, text_bytes
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import Tables

_FILES_MERGED = 10
_LARGE_ENOUGH = 5_000_000
_SNAPSHOTS_KEPT = 50


def merge_small(tables: Tables, table: str, parts: list[Part]) -> list[Part]:
    """Only files of like size are merged, so that a row is rewritten a few times and not at every commit."""
    by_size: dict[int, list[Part]] = defaultdict(list)
    for part in parts:
        by_size[int(math.log10(max(_LARGE_ENOUGH / max(part.size, 5000), 0.1)) + 1)].append(part)
    result = by_size.pop(0, [])
    for group in by_size.values():
        rows = (rows for part in group for rows in read_part(tables.home.locate(part.uri)))
        result += _write(tables, table, group[0], rows) if len(group) >= _FILES_MERGED else group
    return result


def trim(tables: Tables, table: str, parts: list[Part], ends: dict[str, int]) -> list[Part]:
    """The files without the rows at or beyond their input's end."""
    if not ends:
        return []
    trimmed = []
    for part in parts:
        trimmed += _write(tables, table, part, (below(rows, ends) for rows in read_part(tables.home.locate(part.uri))))
    return trimmed


def recount(tables: Tables, parts: list[Part], inputs: dict[str, Input]) -> dict[str, Input]:
    """The inputs' totals, taken from the files of `raw` after a trim."""
    totals = {name: [0, 0] for name in inputs}
    for rows in (rows for part in parts for rows in read_part(tables.home.locate(part.uri), ["input", "text"])):
        for name in pc.unique(rows["input"]).to_pylist():
            own = rows.filter(pc.equal(rows["input"], name))
            totals[name] = [totals[name][0] + len(own), totals[name][1] + text_bytes(own)]
    return {
        name: inputs[name].model_copy(update={"accepted": count, "text_bytes": size, "digest": f"trimmed {count}"})
        for name, (count, size) in totals.items()
    }


def forget_old_snapshots(tables: Tables, table: Table) -> None:
    """Each commit rewrites the list of snapshots, so a stream keeps it short. `gc` frees their files."""
    named = {reference.snapshot_id for reference in table.refs().values()}
    ours = [
        snapshot.snapshot_id
        for snapshot in sorted(table.snapshots(), key=lambda snapshot: snapshot.sequence_number or 0)
        if snapshot.summary and snapshot.summary["lakemill.writer"] != "lake" and snapshot.snapshot_id not in named
    ]
    if len(ours) >= 2 * _SNAPSHOTS_KEPT:
        with tables.errors():
            table.maintenance.expire_snapshots().by_ids(ours[:-_SNAPSHOTS_KEPT]).commit()


def _write(tables: Tables, table: str, like: Part, pieces: Iterable[pa.Table]) -> list[Part]:
    with PartWriter(tables.data(table), SCHEMAS[table], like.partition) as writer:
        for rows in gathered(pieces, ROW_GROUP_BYTES):
            writer.write(rows)
    return writer.parts
