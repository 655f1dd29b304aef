"""Merging the small files that lake ingests leave in `raw` and `rejects`. A topic's reader merges its own.

Rows are copied as they are, and of a source's ledger only the lists of files change, so no content id does.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pyiceberg.table import Table

from lakemill.providers.etl import Merged
from lakemill.storage.home import Home
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.ledger import Ledger
from lakemill_etl.tables.merging import groups_to_merge, merged
from lakemill_etl.tables.parts import PartFile
from lakemill_etl.tables.store import Tables, existing_table

_BRIEF_BYTES = 256_000_000  # the most that a brief merge reads
_OPENING_BYTES = 128_000  # opening a file costs about as much as reading this much of it


@dataclass(frozen=True)
class _Group:
    """Files of one source and table that are to become one."""

    source: str
    table: str
    parts: list[PartFile]


def merge_small_files(home: Home, *, brief: bool) -> Merged:
    """Merge what is worth merging. No stage may be writing.

    A brief merge leaves part of a large backlog for the next, and raises LeaseTaken rather than wait for `stream`.
    """
    found = existing_table(home, "raw")
    if found is None or not found[0].owns(found[1]) or not any(_groups(*found)):
        return Merged()
    tables = found[0]
    with ledgers.writers_lease(tables, wait=not brief):
        groups = list(_groups(tables, tables.load("raw")))
        groups = list(_affordable(groups)) if brief else groups
        written = []
        for source in dict.fromkeys(group.source for group in groups):
            written += _merge_source(tables, source, [group for group in groups if group.source == source])
    return Merged(files=sum(len(group.parts) for group in groups), written_bytes=sum(part.size for part in written))


def sources_of(raw: Table) -> list[str]:
    """List the sources that have a ledger, whether or not the config still names them."""
    return [key.removeprefix(ledgers.PREFIX) for key in raw.properties if key.startswith(ledgers.PREFIX)]


def _groups(tables: Tables, raw: Table) -> Iterator[_Group]:
    held = tables.parts(raw)
    for source in sources_of(raw):
        if (ledger := ledgers.read_ledger(tables, raw, source)).kind == "files":
            own = {"raw": [part for part in held if part.partition[0] == source], "rejects": ledger.rejects}
            yield from (_Group(source, table, group) for table in own for group in groups_to_merge(own[table]))


def _affordable(groups: list[_Group]) -> Iterator[_Group]:
    left = _BRIEF_BYTES
    for group in groups:
        if left > 0:
            yield group
            left -= sum(max(part.size, _OPENING_BYTES) for part in group.parts)


def _merge_source(tables: Tables, source: str, groups: list[_Group]) -> list[PartFile]:
    raw = tables.load("raw")
    ledger = ledgers.read_ledger(tables, raw, source)
    written = [(group, merged(tables, group.table, group.parts)) for group in groups]
    for group, parts in written:
        ledger = _with_merged(ledger, group, parts)
    add = [part for group, parts in written if group.table == "raw" for part in parts]
    remove = [part for group in groups if group.table == "raw" for part in group.parts]
    ledgers.commit_source(tables, raw, source, ledger, add, remove, "merge")
    ledgers.settle_rejects(tables, source)
    return [part for _, parts in written for part in parts]


def _with_merged(ledger: Ledger, group: _Group, parts: list[PartFile]) -> Ledger:
    """Note which inputs the new file holds: that is how ingestion finds the rows of one that has changed."""
    gone = {part.uri for part in group.parts}
    inputs = sorted({name for uri in gone for name in ledger.holds.get(uri, [])})
    holds = {uri: names for uri, names in ledger.holds.items() if uri not in gone} | {p.uri: inputs for p in parts}
    rejects = [part for part in ledger.rejects if part.uri not in gone] + (parts if group.table == "rejects" else [])
    return ledger.model_copy(update={"holds": holds, "rejects": rejects})
