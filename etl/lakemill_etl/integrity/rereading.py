"""Getting back the rows of a lake source's lost files. A topic's are in `messages`."""

from lakemill.storage.home import Home
from lakemill.storage.problems import Depth, Repairs, Survey
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.iceberg_source import load_table
from lakemill_etl.ingestion.lake import LakeUpdate, place_of
from lakemill_etl.ingestion.ledger import InputProgress, Ledger
from lakemill_etl.ingestion.listing import Listing, decoded, list_files
from lakemill_etl.integrity.ledgers import configured, count_rows
from lakemill_etl.integrity.messages import recover_messages
from lakemill_etl.integrity.snapshots import part_flaw
from lakemill_etl.readers.rows import display
from lakemill_etl.tables.parts import PartFile, describe_part
from lakemill_etl.tables.store import Tables


def outlook(home: Home, source: str, ledger: Ledger, part: PartFile) -> str:
    """Say what `recover` can do for one file, before it is asked to."""
    if ledger.kind == "kafka":
        return "reads them again as far as the topic still has them, and names any that are lost"
    names = ledger.holds.get(part.uri, [])
    if gone := sorted(set(names) - _readable(home, source, ledger)):
        more = f" and {len(gone) - 3:,} more" * (len(gone) > 3)
        return (
            f"reads again what the lake still has, and gives up the rows of {', '.join(gone[:3])}{more}, which it has "
            "not. To keep those, first restore this file from a backup, or put them back in the lake"
        )
    return "reads them again from the lake"


def recover(source: str, depth: Depth, repairs: Repairs) -> None:
    tables, survey = Tables(repairs.home), Survey(repairs.home, depth)
    with tables.writers_lease():
        raw = tables.load("raw")
        ledger = ledgers.read_ledger(tables, raw, source)
        held = [part for part in tables.parts(raw) if part.partition[0] == source]
        lost = [part for part in [*held, *ledger.rejects] if part_flaw(survey, part)]
        if not lost and sum(part.rows for part in held) == ledger.accepted:
            return
        whole = [part for part in held if part not in lost]
        ledger = ledger.model_copy(update={"rejects": [part for part in ledger.rejects if part not in lost]})
        if ledger.kind == "kafka":
            ledger, found = recover_messages(tables, source, ledger, whole, repairs)
        else:
            ledger, found = _without_lost(tables, survey, source, ledger, whole, lost, repairs)
        ledgers.commit_source(tables, raw, source, ledger, found, set(held) - set(whole), "repair")
        ledgers.settle_rejects(tables, source)
    read_files_again(tables, source, ledger)


def read_files_again(tables: Tables, name: str, ledger: Ledger) -> None:
    """Ingest a lake source whose ledger has files to read again. If this is cut short, the next run does it."""
    source = configured(tables.home, name)
    if source and not source.kafka and any(not item.version for item in ledger.inputs.values()):
        listing = _listing(tables.home, name, ledger)
        if not listing.is_empty:  # an empty lake may be one that is not mounted
            update = LakeUpdate(tables, source, listing)
            update.read()
            update.commit()
            ledgers.settle_rejects(tables, name)


def _without_lost(
    tables: Tables,
    survey: Survey,
    source: str,
    ledger: Ledger,
    whole: list[PartFile],
    lost: list[PartFile],
    repairs: Repairs,
) -> tuple[Ledger, list[PartFile]]:
    """Return the ledger of the rows that remain, and the files that it lists, and `raw` had lost track of."""
    unlisted = ledger.holds.keys() - {part.uri for part in [*whole, *ledger.rejects, *lost]}
    found = [describe_part(tables.home.locate(uri), (source,)) for uri in sorted(unlisted) if not survey.flaw(uri)]
    holds = {part.uri: ledger.holds[part.uri] for part in [*whole, *found, *ledger.rejects]}
    affected = {name for uri in ledger.holds.keys() - holds.keys() for name in ledger.holds[uri]}
    left = count_rows(tables, (part for part in whole + found if affected.intersection(holds[part.uri])))
    readable, inputs = _readable(tables.home, source, ledger), dict(ledger.inputs)
    for name in sorted(affected & inputs.keys()):
        before, now = inputs[name], left.get(name, InputProgress())
        if name not in readable:
            count = before.accepted - now.accepted
            rows = f"{count:,} rows" if count else "The rejected rows"
            repairs.note_lost(f'{rows} of {name}, which source "{source}" no longer has.')
        # Without a version it is read again. With its digest unchanged, only its rejects would be replaced.
        inputs[name] = before.model_copy(update={"version": ""}) if now.accepted == before.accepted else now
    return ledger.model_copy(update={"inputs": inputs, "holds": holds}), found


def _listing(home: Home, name: str, ledger: Ledger) -> Listing:
    source = configured(home, name)
    if source is None or source.kafka or place_of(source) != ledger.place:
        return Listing()
    if source.iceberg:
        return Listing(snapshot_id=load_table(home, source).metadata.current_snapshot_id)
    return list_files(home, source)


def _readable(home: Home, name: str, ledger: Ledger) -> set[str]:
    """Name the inputs that the source still has. A Delta or Iceberg table has all the rows that count."""
    listing = _listing(home, name, ledger)
    in_tables = ("",) if listing.snapshot_id else tuple(display(listing.prefix_of(decoded(t))) for t in listing.tables)
    files = {display(decoded(path)) for path in listing.files}
    return files | {name for name in ledger.inputs if name.startswith(in_tables)}
