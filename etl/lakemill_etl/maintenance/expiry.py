"""Expiring old snapshots and deleting the files that nothing needs, for upkeep, `gc` and `erase`."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress

from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot

from lakemill.providers.etl import TableHistory
from lakemill.storage.home import Home
from lakemill.storage.leases import confirm_held
from lakemill_etl.curation.split import history
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.lineage.retired import retire
from lakemill_etl.maintenance.compaction import sources_of
from lakemill_etl.tables.fileio import from_iceberg
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.snapshot_files import SnapshotFiles
from lakemill_etl.tables.store import CURATED_WITH, RAW_TAG, Tables, existing_table

log = logging.getLogger(__name__)


def table_history(home: Home) -> TableHistory:
    found = existing_table(home, "raw")
    others = (found[0].find(name) for name in SCHEMAS if name != "raw") if found else ()
    tables = [table for table in (found[1], *others) if table] if found else []
    return TableHistory(
        commits=sum(table.metadata.next_sequence_number() - 1 for table in tables),
        snapshots=frozenset(snapshot.snapshot_id for table in tables for snapshot in table.snapshots()),
    )


def expire(home: Home, keep: set[int], dry_run: bool, *, wait: bool = True) -> int:
    """Keep the current snapshots and those in `keep`, and return the bytes freed. No stage may be running."""
    if existing_table(home, "raw") is None:
        return 0
    tables = Tables(home)
    with ledgers.writers_lease(tables, wait=wait):  # `stream` holds it whenever it has files that no table lists yet
        found = {name: table for name in SCHEMAS if (table := tables.find(name))}
        if not all(tables.owns(table) for table in found.values()):
            log.warning("The tables were made in another home, and their files are there, so they are left alone.")
            return 0
        if curated := found.get("curated"):
            summaries = [snapshot.summary for snapshot in _staying(curated, keep) if snapshot.summary is not None]
            keep = keep | {int(summary.get(key) or 0) for summary in summaries for key in CURATED_WITH.values()}
        return sum(
            _expire_table(tables, name, table, SnapshotFiles(tables, table), _staying(table, keep), dry_run)
            for name, table in found.items()
        )


def expire_holding(tables: Tables, files: set[str]) -> None:
    """Expire the snapshots that hold any of these files, named or not. The caller holds the writers' lease."""
    for name in SCHEMAS:
        if table := tables.find(name):
            listing = SnapshotFiles(tables, table)
            _expire_table(tables, name, table, listing, listing.without(table.snapshots(), files), dry_run=False)


def _expire_table(
    tables: Tables, name: str, table: Table, listing: SnapshotFiles, staying: list[Snapshot], dry_run: bool
) -> int:
    with tables.errors():
        needed = set(map(_canonical, _needed(tables, name, table, listing, staying)))
    unneeded = [info for info in tables.folder(name).walk() if _canonical(info.uri) not in needed]
    if not dry_run:
        confirm_held()  # so no other writer had begun when the folder was listed
        _drop_snapshots(tables, name, table, listing, staying)
        for info in unneeded:
            file = tables.home.locate(info.uri)
            file.delete()
            if file.is_local:
                with suppress(OSError):  # it holds other files
                    os.rmdir(os.path.dirname(info.uri))
    return sum(info.size for info in unneeded)


def _drop_snapshots(tables: Tables, name: str, table: Table, listing: SnapshotFiles, staying: list[Snapshot]) -> None:
    kept = {snapshot.snapshot_id for snapshot in staying}
    going = {each.snapshot_id: each.sequence_number or 0 for each in table.snapshots() if each.snapshot_id not in kept}
    if not going:
        return
    if name == "raw":
        files, oldest = listing.held_by(staying), min(going.values())
        # A row that outlives its file is in one that was written when that file was removed, or later.
        later = sorted((uri for uri, number in files.items() if number > oldest), key=files.__getitem__, reverse=True)
        retire(tables, sorted(listing.held_by(table.snapshots()).keys() - files.keys()), later)
    with tables.errors():
        if tags := [tag for tag, reference in table.refs().items() if reference.snapshot_id in going]:
            with table.manage_snapshots() as references:
                for tag in tags:
                    references.remove_tag(tag)  # a branch goes the same way
        table.maintenance.expire_snapshots().by_ids(sorted(going)).commit()


def _staying(table: Table, keep: set[int]) -> list[Snapshot]:
    named = {reference.snapshot_id for tag, reference in table.refs().items() if not tag.startswith(RAW_TAG)}
    return [snapshot for snapshot in table.snapshots() if snapshot.snapshot_id in keep | named]


def _needed(tables: Tables, name: str, table: Table, listing: SnapshotFiles, staying: list[Snapshot]) -> Iterator[str]:
    yield table.metadata_location
    yield from (entry.metadata_file for entry in table.metadata.metadata_log)  # commits delete these in their turn
    for snapshot in staying:
        yield snapshot.manifest_list
        yield from (manifest.manifest_path for manifest in listing.manifests(snapshot))
    yield from listing.held_by(staying)
    if name == "curated" and history.PROPERTY in table.properties:
        yield table.properties[history.PROPERTY]
        yield from (part.uri for part in history.read_history(tables, table).parts)
    if name == "raw":
        yield from (table.properties[ledgers.PREFIX + source] for source in sources_of(table))
    if name == "rejects":  # a crash may have kept these out of the table so far
        raw = tables.load("raw")
        yield from (part.uri for source in sources_of(raw) for part in ledgers.read_ledger(tables, raw, source).rejects)


def _canonical(uri: str) -> str:
    uri = from_iceberg(uri)
    return os.path.realpath(uri) if uri.startswith("/") else uri
