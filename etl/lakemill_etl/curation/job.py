"""Curation's Spark job, from the files of `raw` to uncommitted files of `curated` and `dropped`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from lakemill.errors import UsageError
from lakemill_etl.curation import tasks
from lakemill_etl.curation.split import Spares, top_up
from lakemill_etl.curation.tasks import BucketResult, Plan, Scan, Totals
from lakemill_etl.ingestion.outcome import Landed
from lakemill_etl.spark.jobs import Buckets
from lakemill_etl.tables.parts import Part
from lakemill_etl.tables.store import Tables

BUCKET_BYTES = 16 << 20  # one bucket is sorted in an executor's memory
_SCAN_BYTES = 8 << 20  # of compressed files, for one task
_ROW_BYTES = 250  # beside the text


def curate(
    tables: Tables, landed: Mapping[str, Landed], raw: Mapping[str, list[Part]], history: list[Part]
) -> BucketResult:
    config = tables.home.config
    size = sum(source.text_bytes + source.accepted * _ROW_BYTES for source in landed.values())
    size += sum(part.rows for part in history) * _ROW_BYTES // 4
    plan = Plan(
        buckets=size // BUCKET_BYTES + 1,
        dedup=config.curate.dedup == "exact",
        fraction=config.curate.validation_fraction,
        folders={
            "curated": tables.data("curated"),
            "dropped": tables.data("dropped"),
            "history": tables.folder("curated") / "splits",
        },
    )
    keyed = {source.name for source in config.sources if source.kafka and source.kafka.keyed}
    scans = {name: list(_scans(tables, parts, Scan([], landed[name].ends))) for name, parts in raw.items()}
    plain = [scan for name in scans.keys() - keyed for scan in scans[name]]
    plain += _scans(tables, history, Scan([], is_history=True))
    blocks = Buckets.scatter(config.spark, partial(tasks.scatter_by_id, plan), plain)
    if updated := [scan for name in keyed for scan in scans[name]]:
        by_key = Buckets(Buckets.scatter(config.spark, partial(tasks.scatter_by_key, plan), updated), plan.buckets)
        blocks = blocks.union(by_key.rescatter(partial(tasks.apply_updates, plan)))
    buckets = Buckets(blocks, plan.buckets)
    results = buckets.reduce("Curating", partial(tasks.settle_bucket, plan))

    first = _merged(results)
    if not first.totals:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in first.dropped.most_common())
        raise UsageError(f"Curation kept no documents (dropped: {reasons}). Add documents to a source.")
    if moves := top_up(first.spares):
        again = sorted({int(doc_id[:8], 16) * plan.buckets >> 32 for doc_id in moves})
        redone = buckets.reduce(
            "Holding documents out", partial(tasks.settle_bucket, replace(plan, chosen=moves)), again
        )
        for bucket, result in zip(again, redone, strict=True):
            for part in (part for parts in results[bucket].parts.values() for part in parts):
                tables.discard(part)
            results[bucket] = result
    return _merged(results)


def _scans(tables: Tables, parts: list[Part], template: Scan) -> Iterator[Scan]:
    files, size = [], 0
    for index, part in enumerate(parts, 1):
        files.append(tables.home.locate(part.uri))
        size += part.size
        if size >= _SCAN_BYTES or index == len(parts):
            yield replace(template, files=files)
            files, size = [], 0


def _merged(results: list[BucketResult]) -> BucketResult:
    whole = BucketResult(totals=defaultdict(Totals), spares=defaultdict(Spares))
    for result in results:
        for table, parts in result.parts.items():
            whole.parts[table] += parts
        for group, totals in result.totals.items():
            whole.totals[group].add(totals)
        for source, spares in result.spares.items():
            whole.spares[source].add(spares)
        whole.dropped += result.dropped
        whole.released += result.released
        whole.refused += result.refused
    return whole
