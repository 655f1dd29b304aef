"""Quick checks for `doctor` and `status`. None starts Spark or changes anything."""

from functools import partial

from lakemill.config.sources import Source
from lakemill.providers.etl import HealthCheck
from lakemill.storage.home import Home
from lakemill.wording import counted, some_files
from lakemill_etl.spark.java import find_java


def java() -> str:
    found = find_java()
    return f"Java {found.version} at {found.home}"


def checks(home: Home) -> list[HealthCheck]:
    sources = [source for source in home.config.sources if not source.indexed]
    each = [HealthCheck(f"source {source.name}", partial(_source, home, source)) for source in sources]
    return [HealthCheck("java", java), HealthCheck("catalog", partial(_catalog, home)), *each] if sources else []


def lag(home: Home) -> dict[str, int]:
    """Count, for each Kafka source, the offsets that its topic has beyond those committed."""
    return {source.name: _lag(home, source) for source in home.config.sources if source.kafka}


def _catalog(home: Home) -> str:
    from lakemill_etl.tables.catalog import describe, warn_if_machine_local
    from lakemill_etl.tables.store import existing_table

    warn_if_machine_local(home)
    state = "has this pipeline's tables" if existing_table(home, "raw") else "is ready"
    return f"{describe(home, home.config.catalog)} {state}"


def _source(home: Home, source: Source) -> str:
    from lakemill_etl.ingestion.ledger import Ledger, stored_ledger
    from lakemill_etl.ingestion.listing import decoded, needed_extras
    from lakemill_etl.ingestion.omissions import Omissions, kept_though_deleted
    from lakemill_etl.ingestion.sources import list_source

    if source.kafka:
        if source.kafka.schema_registry:
            from lakemill_etl.streaming.schema_registry import SchemaRegistry

            SchemaRegistry(source).check()
        return f'topic "{source.kafka.topic}", {_lag(home, source):,} messages to read'
    listing = list_source(home, source)
    if source.iceberg:
        return f"table {source.iceberg.table}, snapshot {listing.snapshot_id}"
    megabytes = sum(size for size, _ in listing.files.values()) / 1e6
    facts = [f"{len(listing.files):,} files, {megabytes:,.1f} MB"] if listing.files or not listing.tables else []
    facts += [f"Delta table {decoded(uri)} at version {n}" for uri, n in listing.tables.items() if n is not None]
    ledger = stored_ledger(home, source.name)
    ledger = ledger if ledger.place == source.path else Ledger()
    omitted = Omissions.of(
        listing, ledger.model_copy(update={"vanished": kept_though_deleted(source, listing, ledger)})
    )
    if omitted.skipped:
        facts.append(f"skipped: {some_files(omitted.skipped_files, omitted.skipped)}")
    if omitted.vanished_files:
        rows = counted(omitted.vanished_rows, "row")
        facts.append(f"deleted, with {rows} still in training: {some_files(omitted.vanished_files)}")
    return ". ".join(["; ".join(facts), *needed_extras(source, listing)])


def _lag(home: Home, source: Source) -> int:
    from lakemill_etl.ingestion.ledger import stored_ledger
    from lakemill_etl.streaming.position import partitions_of
    from lakemill_etl.streaming.topic import Topic

    ledger = stored_ledger(home, source.name)
    with Topic(source) as topic:
        read = partitions_of(ledger) if (ledger.kind, ledger.place) == ("kafka", topic.name) else {}
        offsets = {number: item.offset for number, item in read.items()}
        return sum(
            end - (offsets[number] if earliest <= offsets.get(number, -1) <= end else earliest)
            for number, (earliest, end) in topic.bounds().items()
        )
