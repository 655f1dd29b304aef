"""Expiring old snapshots and deleting the files that nothing needs, for `gc` and `erase`."""

import logging
import os
from collections.abc import Iterator

from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot

from lakemill.home import Home
from lakemill_etl.curation import history
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.lineage.retired import retire
from lakemill_etl.tables.fileio import from_iceberg
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import CURATED_WITH, RAW_TAG, Tables, existing_table

log = logging.getLogger(__name__)


def expire(home: Home, keep: set[int], dry_run: bool) -> int:
    """Keep the current snapshots and those in `keep`, and return the bytes freed. No stage may be running."""
    if existing_table(home, "raw") is None:
        return 0
    tables = Tables(home)
    with ledgers.writers_lease(tables):  # `stream` holds it whenever it has files that no table lists yet
        found = {name: table for name in SCHEMAS if (table := tables.find(name))}
        if not all(tables.owns(table) for table in found.values()):
            log.warning("The tables were made in another home, and their files are there, so they are left alone.")
            return 0
        if curated := found.get("curated"):
            summaries = [snapshot.summary for snapshot in _staying(curated, keep) if snapshot.summary is not None]
            keep = keep | {int(summary.get(key) or 0) for summary in summaries for key in CURATED_WITH.values()}
        return sum(_expire_table(tables, name, table, _staying(table, keep), dry_run) for name, table in found.items())


def expire_holding(tables: Tables, files: set[str]) -> None:
    """Expire the snapshots that hold any of these files, named or not. The caller holds the writers' lease."""
    for name in SCHEMAS:
        if table := tables.find(name):
            listings = ((each, tables.parts(table, each.snapshot_id)) for each in table.snapshots())
            staying = [each for each, parts in listings if not any(part.uri in files for part in parts)]
            _expire_table(tables, name, table, staying, dry_run=False)


def _expire_table(tables: Tables, name: str, table: Table, staying: list[Snapshot], dry_run: bool) -> int:
    going = {snapshot.snapshot_id for snapshot in table.snapshots()} - {snapshot.snapshot_id for snapshot in staying}
    with tables.errors():
        needed = {_canonical(uri) for uri in _needed(tables, name, table, staying)}
        unneeded = [info for info in tables.folder(name).walk() if _canonical(info.uri) not in needed]
        if going and not dry_run:
            if name == "raw":
                kept = {part.uri for each in staying for part in tables.parts(table, each.snapshot_id)}
                retire(tables, {part.uri for each in going for part in tables.parts(table, each)} - kept, kept)
            for tag in [tag for tag, reference in table.refs().items() if reference.snapshot_id in going]:
                table.manage_snapshots().remove_tag(tag).commit()  # a branch goes the same way
            table.maintenance.expire_snapshots().by_ids(sorted(going)).commit()
    for info in unneeded if not dry_run else ():
        file = tables.home.locate(info.uri)
        file.delete()
        if file.is_local and not os.listdir(folder := os.path.dirname(info.uri)):
            os.rmdir(folder)
    return sum(info.size for info in unneeded)


def _staying(table: Table, keep: set[int]) -> list[Snapshot]:
    named = {reference.snapshot_id for tag, reference in table.refs().items() if not tag.startswith(RAW_TAG)}
    return [snapshot for snapshot in table.snapshots() if snapshot.snapshot_id in keep | named]


def _needed(tables: Tables, name: str, table: Table, snapshots: list[Snapshot]) -> Iterator[str]:
    yield table.metadata_location
    yield from (entry.metadata_file for entry in table.metadata.metadata_log)  # commits delete these in their turn
    for snapshot in snapshots:
        yield snapshot.manifest_list
        yield from (manifest.manifest_path for manifest in snapshot.manifests(table.io))
        yield from (part.uri for part in tables.parts(table, snapshot.snapshot_id))
    if name == "curated" and history.PROPERTY in table.properties:
        yield table.properties[history.PROPERTY]
        yield from (part.uri for part in history.read_history(tables, table).parts)
    raw = tables.load("raw")
    for key, ledger_file in raw.properties.items():
        if key.startswith(ledgers.PREFIX):
            yield ledger_file
            if name == "rejects":  # a crash may have kept these out of the table so far
                ledger = ledgers.read_ledger(tables, raw, key.removeprefix(ledgers.PREFIX))
                yield from (part.uri for part in ledger.rejects)


def _canonical(uri: str) -> str:
    uri = from_iceberg(uri)
    return os.path.realpath(uri) if uri.startswith("/") else uri
