"""Rewriting a topic's table files: merging the many small ones, and removing rows that are to be read again."""

import pyarrow.compute as pc
from pyiceberg.table import Table

from lakemill_etl.ingestion.ledger import InputProgress
from lakemill_etl.tables.merging import groups_to_merge, merged, write_like
from lakemill_etl.tables.parts import PartFile, below, read_part, text_bytes
from lakemill_etl.tables.store import Tables

_SNAPSHOTS_KEPT = 50


def merge_small(tables: Tables, table: str, parts: list[PartFile]) -> list[PartFile]:
    """Return the files that hold the same rows as `parts`, after merging those that are worth it."""
    groups = list(groups_to_merge(parts))
    gone = {part for group in groups for part in group}
    written = [part for group in groups for part in merged(tables, table, group)]
    return [part for part in parts if part not in gone] + written


def trim(tables: Tables, table: str, parts: list[PartFile], ends: dict[str, int]) -> list[PartFile]:
    """Rewrite the files without the rows at or beyond their input's offset in `ends`."""
    if not ends:
        return []
    trimmed = []
    for part in parts:
        pieces = (below(rows, ends) for rows in read_part(tables.home.locate(part.uri)))
        trimmed += write_like(tables, table, part, pieces)
    return trimmed


def recount(tables: Tables, parts: list[PartFile], inputs: dict[str, InputProgress]) -> dict[str, InputProgress]:
    """Count each input's rows and bytes afresh from the files of `raw`, after a trim."""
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
    """Expire a stream's old snapshots, since each commit rewrites the whole list. Upkeep frees their files."""
    lake = [each for each in table.snapshots() if each.summary and each.summary["lakemill.writer"] == "lake"]
    # The snapshot before a lake's commit may be the last to hold the rows that it removed, whose names expiry saves.
    spared = {reference.snapshot_id for reference in table.refs().values()}
    spared |= {snapshot_id for each in lake for snapshot_id in (each.snapshot_id, each.parent_snapshot_id or 0)}
    ours = [
        snapshot.snapshot_id
        for snapshot in sorted(table.snapshots(), key=lambda snapshot: snapshot.sequence_number or 0)
        if snapshot.summary and snapshot.snapshot_id not in spared
    ]
    if len(ours) >= 2 * _SNAPSHOTS_KEPT:
        with tables.errors():
            table.maintenance.expire_snapshots().by_ids(ours[:-_SNAPSHOTS_KEPT]).commit()
