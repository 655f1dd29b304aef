"""The `ingest_stream` stage: Kafka topics, up to the pinned offsets, into `raw` and `rejects`."""

from lakemill.config.sources import Source
from lakemill.home import Home
from lakemill.progress import progress
from lakemill.stage import Outcome, StageContext
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.outcome import Landed, Tally, announce, outcome, report_rejects
from lakemill_etl.tables.store import Tables


def pin(home: Home) -> dict[str, dict[str, int]]:
    """Each topic's end offsets, by partition."""
    ends = {}
    for source in _sources(home):
        from lakemill_etl.streaming.topic import Topic  # kafka-python is slow to import

        with Topic(source) as topic:
            ends[source.name] = {str(number): bounds.end for number, bounds in topic.bounds().items()}
    return ends


def run(context: StageContext) -> Outcome:
    total, landed, changed = Tally(), {}, False
    for source in _sources(context.home):
        from lakemill_etl.streaming.ingester import Ingester

        tables = Tables(context.home)
        ends = {int(number): end for number, end in context.pinned[source.name].items()}
        with Ingester(tables, source) as ingester, progress(f"Reading {source.name}") as report:
            ingester.catch_up(ends, report)
        report_rejects(source, ingester.tally)
        total.add(ingester.tally)
        changed |= ingester.changed
        landed[source.name] = _landed(tables, source)
    return announce(context.home, "ingest_stream", outcome(total, landed, changed=changed))


def _landed(tables: Tables, source: Source) -> Landed:
    from lakemill_etl.streaming.position import partitions_of

    raw = tables.load("raw")
    ledger = ledgers.read_ledger(tables, raw, source.name)
    ends = {name: item.offset for name, item in ledger.inputs.items()}
    offsets = {str(number): item.offset for number, item in sorted(partitions_of(ledger).items())}
    return ledgers.landed(raw, ledger).model_copy(update={"ends": ends, "offsets": offsets})


def _sources(home: Home) -> list[Source]:
    return [source for source in home.config.sources if source.kafka]
