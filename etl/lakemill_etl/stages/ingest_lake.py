"""The `ingest_lake` stage: new and changed files, and Iceberg tables, into `raw` and `rejects`."""

import logging
from typing import Any

from lakemill.config.sources import Source
from lakemill.errors import LakemillError, UsageError
from lakemill.home import Home
from lakemill.stage import Outcome, StageContext
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.iceberg_source import load_table
from lakemill_etl.ingestion.lake import LakeUpdate, place_of
from lakemill_etl.ingestion.listing import Listing, list_files, why_empty
from lakemill_etl.ingestion.outcome import Tally, announce, outcome, report_rejects
from lakemill_etl.spark.java import find_java
from lakemill_etl.tables.catalog import warn_if_machine_local
from lakemill_etl.tables.store import Tables, existing_table

log = logging.getLogger(__name__)

_SKIPPED_NAMED = 100


def pin(home: Home) -> dict[str, Any]:
    if all(source.indexed for source in home.config.sources):
        return {}
    find_java()
    warn_if_machine_local(home)
    existing_table(home, "raw")
    return {source.name: list_source(home, source).model_dump(mode="json") for source in _sources(home)}


def list_source(home: Home, source: Source) -> Listing:
    """What a source holds now. Nothing is acceptable only while the rows of earlier runs are kept."""
    if source.iceberg:
        return Listing(snapshot_id=load_table(home, source).metadata.current_snapshot_id)
    listing = list_files(home, source)
    if not listing.files:
        problem = why_empty(home, source, listing)
        earlier = ledgers.stored_ledger(home, source.name)
        if source.on_delete == "drop" or earlier.place != place_of(source) or not earlier.accepted:
            raise UsageError(problem)
        log.warning("%s Going on with the %s rows read from it earlier.", problem, f"{earlier.accepted:,}")
    return listing


def run(context: StageContext) -> Outcome:
    return announce(context.home, "ingest_lake", _ingest(context))


def _ingest(context: StageContext) -> Outcome:
    sources = _sources(context.home)
    if not sources:
        return outcome(Tally(), {}, changed=False, files=0, skipped=0, skipped_files=[])
    tables = Tables(context.home)
    listings = {source.name: Listing.model_validate(context.pinned[source.name]) for source in sources}
    updates = [LakeUpdate(tables, source, listings[source.name]) for source in sources]
    try:
        for update in updates:
            update.read()
            update.check()
    except LakemillError:
        for update in updates:
            update.abandon()
        raise
    total = Tally()
    for update in updates:
        context.confirm_lease()
        update.commit()
        ledgers.settle_rejects(tables, update.source.name)
        report_rejects(update.source, update.tally)
        total.add(update.tally)
    changed = any(update.files_read or update.files_removed for update in updates)
    skipped = [name for listing in listings.values() for name in listing.skipped]
    if skipped and changed:
        log.info("Skipped %d files of no known format, such as %s.", len(skipped), ", ".join(skipped[:3]))
    raw = tables.load("raw")
    return outcome(
        total,
        {name: ledgers.landed(raw, ledgers.read_ledger(tables, raw, name)) for name in listings},
        changed=changed,
        files=sum(update.files_read for update in updates),
        skipped=len(skipped),
        skipped_files=skipped[:_SKIPPED_NAMED],
    )


def _sources(home: Home) -> list[Source]:
    return [source for source in home.config.sources if source.path or source.iceberg]
