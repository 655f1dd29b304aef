"""What can be wrong with the tables, in the order in which it must be mended."""

from collections.abc import Iterator
from functools import partial

from pyiceberg.table import Table

from lakemill.storage.problems import Depth, Flaw, Problem, Repairs, Survey
from lakemill_etl.integrity import registration, sources, splits
from lakemill_etl.integrity.snapshots import SnapshotReader, drop_snapshots
from lakemill_etl.lineage import retired
from lakemill_etl.tables.fileio import from_iceberg
from lakemill_etl.tables.folders import has_commits, table_folder
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import Tables

_WITHOUT_SNAPSHOT = {
    "raw": "expires the earlier snapshots that hold it",
    "rejects": "expires the earlier snapshots that hold it",
    "curated": "drops the snapshots that hold it, and the next run curates again",
    "dropped": "drops the snapshots that hold it, and the next run curates again",
}


def problems(survey: Survey) -> Iterator[Problem]:
    home = survey.home
    if unregistered := list(registration.problems(survey)):
        yield from unregistered
        return
    if not any(has_commits(table_folder(home, name)) for name in SCHEMAS):
        return
    tables = Tables(home)
    found = {name: table for name in SCHEMAS if (table := tables.find(name))}
    survey.files_in(home.warehouse / home.config.name)
    readers = {name: SnapshotReader(survey, table) for name, table in found.items()}
    if "raw" in found and (of_rows := list(sources.problems(survey, tables, found, readers))):
        yield from of_rows
        return
    if "curated" in found:
        yield from splits.problems(survey, tables, found["curated"])
    for name, table in found.items():
        yield from _snapshot_problems(survey, name, table, readers[name])
    if survey.depth > Depth.QUICK:
        yield from _retired_problems(survey)


def _snapshot_problems(survey: Survey, name: str, table: Table, reader: SnapshotReader) -> Iterator[Problem]:
    current = table.current_snapshot()
    snapshots = table.snapshots() if survey.depth > Depth.QUICK else [current] if current else []
    holders: dict[str, set[int]] = {}
    flaws: dict[str, Flaw] = {}
    for snapshot in snapshots:
        flaws |= (found := reader.read(snapshot).flaws)
        for uri in found:
            holders.setdefault(uri, set()).add(snapshot.snapshot_id)
    for uri, flaw in flaws.items():
        # Curation replaces a data file by itself, but not a snapshot that it cannot list.
        stops = current is not None and current.snapshot_id in holders[uri] and uri.endswith(".avro")
        mend = partial(_drop, name, holders[uri], uri, survey.depth)
        yield Problem.of(f"{uri}, of the table {name}, is {flaw}.", flaw, _WITHOUT_SNAPSHOT[name], mend, stops)


def _drop(name: str, going: set[int], uri: str, depth: Depth, repairs: Repairs) -> None:
    tables = Tables(repairs.home)
    with tables.writers_lease():
        table = tables.load(name)
        going = going & {snapshot.snapshot_id for snapshot in table.snapshots()}
        if name == "raw":  # so that old models can still name the documents of the files that are whole
            reader = SnapshotReader(Survey(repairs.home, depth), table)
            held = {each.snapshot_id: {part.uri for part in reader.read(each).parts} for each in table.snapshots()}
            staying = {uri for each in held.keys() - going for uri in held[each]}
            retired.retire(tables, {uri for each in going for uri in held[each]} - staying, staying)
        if earlier := sorted(going - {table.metadata.current_snapshot_id}):
            repairs.note_lost(f"Earlier snapshots of {name}, and no present row: {', '.join(map(str, earlier))}.")
        drop_snapshots(tables, name, going)
        repairs.set_aside(repairs.home.locate(from_iceberg(uri)))


def _retired_problems(survey: Survey) -> Iterator[Problem]:
    def give_up(uri: str, repairs: Repairs) -> None:
        repairs.note_lost("The keys and origins of some documents that have left the lake. Their doc_ids remain.")
        repairs.set_aside(repairs.home.locate(uri.rpartition("/")[0]))

    for marker in survey.files_in(survey.home.pipeline / "retired"):
        if marker.endswith(".whole") and (flaw := survey.flaw(uri := marker.removesuffix(".whole"))):
            yield Problem(f"{uri} is {flaw}.", "sets it aside, with the names that it held", partial(give_up, uri))
