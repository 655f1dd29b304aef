"""Each source's ledger against its rows in `raw` and `rejects`. Either can be mended from the other."""

from collections.abc import Iterator
from functools import partial

from pyiceberg.table import Table

from lakemill.storage.problems import Depth, Flaw, Problem, Repairs, Survey
from lakemill.storage.records import DamagedFile
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.integrity import rereading
from lakemill_etl.integrity.ledgers import ledger_from_rows
from lakemill_etl.integrity.registration import UNDONE
from lakemill_etl.integrity.snapshots import Contents, SnapshotReader, drop_snapshots
from lakemill_etl.tables.fileio import from_iceberg
from lakemill_etl.tables.parts import PartFile
from lakemill_etl.tables.store import Tables

_WRITER = {"lakemill.writer": "repair"}


def problems(
    survey: Survey, tables: Tables, found: dict[str, Table], readers: dict[str, SnapshotReader]
) -> Iterator[Problem]:
    raw, reader = found["raw"], readers["raw"]
    if (tables.folder("raw") / "metadata" / UNDONE).exists():
        outlook = "makes the commit again from its manifests"
        yield Problem("The last commit to raw is yet to be restored.", outlook, _redo_commit, stops_runs=True)
        return
    for name in found.keys() & {"raw", "rejects"}:
        contents = readers[name].read(found[name].current_snapshot())
        if unlisted := {uri: flaw for uri, flaw in contents.flaws.items() if uri.endswith(".avro")}:
            for uri, flaw in unlisted.items():
                what, outlook = f"{uri}, of the table {name}, is {flaw}.", "lists the table's files again"
                yield Problem(what, outlook, partial(_keep_listed, name), stops_runs=True)
            return
    parts = tables.parts(raw)
    named = {key.removeprefix(ledgers.PREFIX) for key in raw.properties if key.startswith(ledgers.PREFIX)}
    for source in sorted(named | {part.partition[0] for part in parts}):
        held = [part for part in parts if part.partition[0] == source]
        yield from _source_problems(survey, tables, raw, reader, source, held)


def _source_problems(
    survey: Survey, tables: Tables, raw: Table, reader: SnapshotReader, source: str, held: list[PartFile]
) -> Iterator[Problem]:
    rebuild = partial(_rebuild_ledger, source, survey.depth)
    try:
        ledger = ledgers.read_ledger(tables, raw, source)
    except DamagedFile:
        file = tables.home.locate(ledgers.pointer(raw, source) or "")
        what = f'{file}, the ledger of source "{source}", is {"damaged" if file.exists() else "missing"}.'
        yield Problem(what, "makes it again from the source's rows", rebuild, stops_runs=True)
        return
    rows = sum(part.rows for part in held)
    unknown = ledger.kind == "files" and any(part.uri not in ledger.holds for part in held)
    if rows > ledger.accepted or unknown:
        what = f'raw holds rows of source "{source}" that its ledger does not know.'
        yield Problem(what, "makes the ledger again from the rows", rebuild, stops_runs=True)
        return
    flaws: dict[PartFile, Flaw] = {part: flaw for part in [*held, *ledger.rejects] if (flaw := reader.flaw(part))}
    recover = partial(rereading.recover, source, survey.depth)
    for part, flaw in flaws.items():
        what = f'{part.uri}, with {part.rows:,} rows of source "{source}", is {flaw}.'
        yield Problem.of(what, flaw, rereading.outlook(tables.home, source, ledger, part), recover, stops_runs=True)
    if rows < ledger.accepted and not flaws:
        what = f'raw lacks {ledger.accepted - rows:,} rows of source "{source}" that its ledger counts.'
        yield Problem(what, "finds their files, or reads them again", recover, stops_runs=True)


def _keep_listed(name: str, repairs: Repairs) -> None:
    """Replace a snapshot that cannot be listed with one of the files that can. The ledgers tell what it lacks."""
    tables = Tables(repairs.home)
    with tables.writers_lease():
        table = tables.load(name)
        current = table.current_snapshot()
        contents = SnapshotReader(Survey(repairs.home, Depth.FULL), table).read(current)
        if current and any(uri.endswith(".avro") for uri in contents.flaws):
            drop_snapshots(tables, name, {current.snapshot_id})
            tables.commit(tables.load(name), contents.parts, summary=_WRITER)
        for source in repairs.home.config.sources if name == "rejects" else ():
            ledgers.settle_rejects(tables, source.name)


def _redo_commit(repairs: Repairs) -> None:
    """Give `raw` the files of the commit whose metadata was lost, if it made a snapshot. The ledgers then follow."""
    tables = Tables(repairs.home)
    with tables.writers_lease():
        raw, survey = tables.load("raw"), Survey(repairs.home, Depth.FULL)
        reader, folder = SnapshotReader(survey, raw), tables.folder("raw") / "metadata"
        known = {from_iceberg(snapshot.manifest_list) for snapshot in raw.snapshots()}
        lists = [info for info in folder.walk() if "/snap-" in info.uri and info.uri not in known]
        for info in sorted(lists, key=lambda info: -info.modified):
            manifests = [] if survey.flaw(info.uri) else reader.manifests(info.uri)
            if any(manifest.sequence_number >= raw.metadata.next_sequence_number() for manifest in manifests):
                if not (contents := reader.read_list(info.uri)).flaws:
                    _set_parts(tables, raw, reader, contents)
                break
        (folder / UNDONE).delete()


def _set_parts(tables: Tables, raw: Table, reader: SnapshotReader, wanted: Contents) -> None:
    current = raw.current_snapshot()
    if current and reader.read(current).flaws:
        drop_snapshots(tables, "raw", {current.snapshot_id})
        raw = tables.load("raw")
    before, after = set(tables.parts(raw)), set(wanted.parts)
    tables.commit(raw, after - before, before - after, summary=_WRITER)


def _rebuild_ledger(source: str, depth: Depth, repairs: Repairs) -> None:
    tables = Tables(repairs.home)
    with tables.writers_lease():
        raw, rejects = tables.load("raw"), tables.load("rejects")
        reader = SnapshotReader(Survey(repairs.home, depth), raw)
        held, rejected = ([p for p in tables.parts(table) if p.partition[0] == source] for table in (raw, rejects))
        lost = [part for part in held + rejected if reader.flaw(part)]
        for part in lost:
            repairs.note_lost(f"Which inputs the {part.rows:,} rows in {part.uri} came from, and so maybe the rows.")
        whole, rejected = ([part for part in parts if part not in lost] for parts in (held, rejected))
        ledger = ledger_from_rows(tables, source, whole, rejected)
        ledgers.commit_source(tables, raw, source, ledger, (), set(held) - set(whole), "repair")
        ledgers.settle_rejects(tables, source)
    rereading.read_files_again(tables, source, ledger)
