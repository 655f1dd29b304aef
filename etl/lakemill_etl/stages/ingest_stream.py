"""The `ingest_stream` stage: Kafka topics, up to the pinned offsets, into `raw` and `rejects`."""

from lakemill.config.sources import Source
from lakemill.pipeline.stage import Stage, StageContext
from lakemill.progress import progress
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.outcome import Tally, report_rejects
from lakemill_etl.ingestion.result import Landed, StreamIngested, behind_production, conclude
from lakemill_etl.readers.rows import ReadOptions
from lakemill_etl.tables.store import Tables

EndOffsets = dict[str, dict[int, int]]  # by source, then partition


class IngestStream(Stage[EndOffsets]):
    artifact = StreamIngested
    writes_tables = True

    def pin(self, home: Home) -> EndOffsets:
        ends = {}
        for source in _sources(home):
            from lakemill_etl.streaming.topic import Topic  # kafka-python is slow to import

            ReadOptions.of(source, home.config.ingest)  # refuses a `where` that is no condition
            with Topic(source) as topic:
                ends[source.name] = {number: bounds.end for number, bounds in topic.bounds().items()}
        return ends

    def run(self, context: StageContext[EndOffsets]) -> Outcome:
        total, landed, changed = Tally(), {}, False
        warnings: list[str] = []
        for source in _sources(context.home):
            from lakemill_etl.streaming.ingester import Ingester

            tables = Tables(context.home)
            tables.add_new_columns()
            if context.variant and ledgers.pointer(tables.find("raw"), source.name):  # it takes `raw` as it is
                landed[source.name] = _landed(tables, source)
                offsets, ends = landed[source.name].offsets or {}, context.pinned[source.name]
                if any(offsets.get(str(partition), 0) < end for partition, end in ends.items()):
                    warnings.append(behind_production(source.name))
                continue
            with Ingester(tables, source) as ingester, progress(f"Reading {source.name}") as report:
                ingester.catch_up(context.pinned[source.name], report)
            report_rejects(source, ingester.tally)
            total.add(ingester.tally)
            changed |= ingester.changed
            warnings += ingester.warnings
            landed[source.name] = _landed(tables, source)
        result = StreamIngested(
            read=total.read,
            accepted=total.accepted,
            rejected=total.rejected,
            not_matching=total.not_matching,
            reasons=total.reasons,
            sources=landed,
        )
        result = result.model_copy(update={"warnings": warnings})
        return conclude(context.home, result, changed=changed, for_variant=context.variant is not None)


def _landed(tables: Tables, source: Source) -> Landed:
    from lakemill_etl.streaming.position import partitions_of

    raw = tables.load("raw")
    ledger = ledgers.read_ledger(tables, raw, source.name)
    ends = {name: item.offset for name, item in ledger.inputs.items()}
    offsets = {str(number): item.offset for number, item in sorted(partitions_of(ledger).items())}
    return ledgers.landed(raw, ledger).model_copy(update={"ends": ends, "offsets": offsets})


def _sources(home: Home) -> list[Source]:
    return [source for source in home.config.sources if source.kafka]
