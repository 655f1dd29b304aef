"""The `ingest_lake` stage: new and changed files, and Delta and Iceberg tables, into `raw` and `rejects`."""

import logging

from lakemill.config.sources import Source
from lakemill.errors import LakemillError
from lakemill.pipeline.stage import Stage, StageContext
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome
from lakemill.wording import some_files
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.changes import find_changes
from lakemill_etl.ingestion.lake import LakeUpdate
from lakemill_etl.ingestion.listing import Listing, needed_extras
from lakemill_etl.ingestion.omissions import Omissions
from lakemill_etl.ingestion.ordering import ListingOrder
from lakemill_etl.ingestion.outcome import Tally, report_rejects
from lakemill_etl.ingestion.result import LakeIngested, behind_production, conclude
from lakemill_etl.ingestion.sources import list_source
from lakemill_etl.spark.java import find_java
from lakemill_etl.tables.catalog import warn_if_machine_local
from lakemill_etl.tables.store import Tables, existing_table

log = logging.getLogger(__name__)

_FILES_NAMED = 100

Listings = dict[str, Listing]  # by source


class IngestLake(Stage[Listings]):
    artifact = LakeIngested
    writes_tables = True

    def pin(self, home: Home) -> Listings:
        if all(source.indexed for source in home.config.sources):
            return {}
        find_java()
        warn_if_machine_local(home)
        existing_table(home, "raw")
        return {source.name: list_source(home, source) for source in _sources(home)}

    def run(self, context: StageContext[Listings]) -> Outcome:
        sources = _sources(context.home)
        if not sources:
            nothing = LakeIngested(read=0, accepted=0, rejected=0, reasons={}, sources={})
            return conclude(context.home, nothing, changed=False)
        tables = Tables(context.home)
        tables.add_new_columns()
        order, total = ListingOrder(context.home, context.started), Tally()
        listings = {source.name: order.newest(source, context.pinned[source.name]) for source in sources}
        # A variant takes `raw` as it is, and reads only a source that has never been read.
        as_they_are = [each for each in sources if context.variant and ledgers.pointer(tables.find("raw"), each.name)]
        updates = [LakeUpdate(tables, source, listings[source.name]) for source in sources if source not in as_they_are]
        try:
            for update in updates:
                update.read()
                update.check()
            order.note({update.source.name: listings[update.source.name] for update in updates})
            for update in updates:
                context.confirm_lease()
                update.commit()
                ledgers.settle_rejects(tables, update.source.name)
                report_rejects(update.source, update.tally)
                total.add(update.tally)
        except LakemillError:
            for update in updates:
                update.abandon()
            raise
        changed = any(update.files_read or update.files_removed for update in updates)
        raw = tables.load("raw")
        stored = {name: ledgers.read_ledger(tables, raw, name) for name in listings}
        omitted = [Omissions.of(listings[name], ledger) for name, ledger in stored.items()]
        warnings = [text for each in updates for text in needed_extras(each.source, listings[each.source.name])]
        warnings += [
            behind_production(each.name)
            for each in as_they_are
            if find_changes(context.home, each, listings[each.name], stored[each.name]).pieces
        ]
        result = LakeIngested(
            read=total.read,
            accepted=total.accepted,
            rejected=total.rejected,
            not_matching=total.not_matching,
            reasons=total.reasons,
            sources={name: ledgers.landed(raw, ledger) for name, ledger in stored.items()},
            warnings=warnings + [warning for update in updates for warning in update.warnings],
            files=sum(update.files_read for update in updates),
            skipped=sum(each.skipped for each in omitted),
            skipped_files=[name for each in omitted for name in each.skipped_files][:_FILES_NAMED],
            vanished=sum(len(each.vanished_files) for each in omitted),
            vanished_files=[name for each in omitted for name in each.vanished_files][:_FILES_NAMED],
            vanished_rows=sum(each.vanished_rows for each in omitted),
            delta_versions={table: number for ledger in stored.values() for table, number in ledger.tables.items()},
        )
        if result.skipped and changed:
            log.info("Skipped %s.", some_files(result.skipped_files, result.skipped))
        return conclude(context.home, result, changed=changed, for_variant=context.variant is not None)


def _sources(home: Home) -> list[Source]:
    return [source for source in home.config.sources if source.path or source.iceberg]
