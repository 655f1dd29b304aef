"""Curation's Spark jobs, from the files of `raw` to uncommitted files of `curated` and `dropped`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from lakemill.errors import UsageError
from lakemill.storage.hashing import digest
from lakemill_etl.curation import scanning, settling, writing
from lakemill_etl.curation.annotators.examining import Examiner
from lakemill_etl.curation.dedup import components
from lakemill_etl.curation.findings import Findings
from lakemill_etl.curation.limits import check_dropped
from lakemill_etl.curation.plan import CurationPlan
from lakemill_etl.curation.scanning import RawFile, Route
from lakemill_etl.curation.settling import Settlement, Totals
from lakemill_etl.curation.split.assignment import SplitBalance, fill_empty_splits
from lakemill_etl.ingestion.result import Landed
from lakemill_etl.spark.jobs import Blocks, Buckets
from lakemill_etl.tables.parts import PartFile
from lakemill_etl.tables.store import Tables

RANGE_BYTES = 32 << 20  # one range is sorted in an executor's memory
BUCKET_ROWS = 1 << 18  # one bucket is sorted there too
SCAN_BYTES = 8 << 20  # of compressed files, for one task
_ROW_BYTES = 250  # a row's size without its text
_CACHED_SHARE = 1 / 16  # the share of the work on a file that remains when its facts are cached
_FETCHED_FILES = 16  # the most files of `raw` that one task fetches text from


def curate(
    tables: Tables,
    examiner: Examiner,
    landed: Mapping[str, Landed],
    raw: Mapping[str, list[PartFile]],
    history: list[PartFile],
    earlier: list[PartFile],
    *,
    afresh: bool,
) -> Settlement:
    """Curate the files of `raw`, reusing those of `earlier` that are still right. `afresh` ignores cached facts."""
    home, cache = tables.home, tables.home.cache / "examined"
    parts = [part for name in sorted(raw) for part in raw[name]]
    rows = max(sum(source.accepted for source in landed.values()), sum(part.rows for part in history))
    ranges = _power_of_two(sum(source.text_bytes for source in landed.values()) + rows * _ROW_BYTES, RANGE_BYTES)
    plan = CurationPlan(
        settings=home.config.curate,
        ranges=ranges,
        buckets=min(_power_of_two(rows, BUCKET_ROWS), ranges),
        raw=[home.locate(part.uri) for part in parts],
        earlier=[(part, home.locate(part.uri)) for part in earlier],
        folders={
            "curated": tables.data("curated"),
            "dropped": tables.data("dropped"),
            "history": tables.folder("curated") / "splits",
        },
    )
    names = [f"{digest([part.uri, examiner.content_id])}.parquet" for part in parts]
    cached = {file.name for file in cache.children()}
    for name in cached if afresh else cached - set(names):
        (cache / name).delete()
    cached = set() if afresh else cached
    files = [
        (RawFile(number, plan.raw[number], cache / name, landed[part.partition[0]].ends), part)
        for number, (part, name) in enumerate(zip(parts, names, strict=True))
    ]
    buckets = _sorted_out(tables, plan, _sender(tables, plan, examiner, files), cached, history)
    result, wanted = _settled(tables, plan, buckets)
    if result.wanted_bytes:
        writers = min(_power_of_two(result.wanted_bytes, RANGE_BYTES), ranges)
        readers = min(max(writers, len(parts) // _FETCHED_FILES), len(parts))
        fetched = Buckets(Buckets(wanted, readers).rescatter(partial(writing.fetch, plan, writers)), writers)
        for written in fetched.reduce("Writing curated documents", partial(writing.write, plan)):
            result.parts["curated"] += written
    return result


RowSender = Callable[[Route, set[str] | None], Blocks]


def _sender(tables: Tables, plan: CurationPlan, examiner: Examiner, files: list[tuple[RawFile, PartFile]]) -> RowSender:
    """Make a function that sends all rows along a route, given the names of the cached facts (None for all)."""
    config = tables.home.config
    keyed = {source.name for source in config.sources if source.kafka and source.kafka.keyed}
    plain, updated = ([pair for pair in files if (pair[1].partition[0] in keyed) == side] for side in (False, True))
    by_key: list[Buckets] = []

    def send(route: Route, cached: set[str] | None) -> Blocks:
        blocks = Buckets.scatter(config.spark, partial(scanning.scan, examiner, route), list(_scans(plain, cached)))
        if updated and not by_key:
            scan = partial(scanning.scan, examiner, partial(scanning.by_update_key, plan.buckets))
            by_key.append(Buckets(Buckets.scatter(config.spark, scan, list(_scans(updated, cached))), plan.buckets))
        return blocks.union(by_key[0].rescatter(partial(scanning.after_updates, route))) if by_key else blocks

    return send


def _sorted_out(
    tables: Tables, plan: CurationPlan, send: RowSender, cached: set[str], history: list[PartFile]
) -> Buckets:
    """Bucket all rows by doc_id, together with their split history and the winners among their near-duplicates."""
    labels, near = None, plan.settings.dedup == "near"
    if near:
        bands = Buckets(send(partial(scanning.by_band, plan.buckets, plan.settings.exclude), cached), plan.buckets)
        labels = components.labelled("Examining documents", bands, plan.buckets)
    blocks = send(partial(scanning.by_doc_id, plan.buckets), None if near else cached)
    if files := [tables.home.locate(part.uri) for part in history]:
        blocks = blocks.union(Buckets.scatter(tables.home.config.spark, partial(scanning.scan_history, plan), files))
    buckets = Buckets(blocks, plan.buckets)
    if labels is None:
        return buckets
    clusters = Buckets(buckets.plus(labels).rescatter(partial(settling.gather_clusters, plan)), plan.buckets)
    return buckets.plus(clusters.rescatter(partial(settling.name_winners, plan)))


def _settled(tables: Tables, plan: CurationPlan, buckets: Buckets) -> tuple[Settlement, Blocks]:
    results, wanted = buckets.reduce_and_scatter("Curating", partial(settling.settle, plan))
    result, final = _merged(results), False
    try:
        kept: Counter[str] = Counter()
        for (source, _), totals in result.totals.items():
            kept[source] += totals.documents
        check_dropped(tables, result.findings, kept)
        if not kept:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in result.findings.by_reason().most_common())
            raise UsageError(f"Curation kept no documents (dropped: {reasons}). Add documents to a source.")
        if final := not (moves := fill_empty_splits(result.balances)):
            return result, wanted
    finally:
        for part in () if final else result.parts["dropped"] + result.parts["history"]:
            tables.discard(part)
    again = partial(settling.settle, replace(plan, chosen=moves))
    results, wanted = buckets.reduce_and_scatter("Holding documents out", again)
    return _merged(results), wanted


def _scans(files: list[tuple[RawFile, PartFile]], cached: set[str] | None) -> Iterator[list[RawFile]]:
    group, size = [], 0.0
    files = sorted(files, key=lambda pair: pair[0].cached.name in (cached or ()))  # the slow ones start first
    for index, (file, part) in enumerate(files, 1):
        group.append(file)
        size += part.size * (_CACHED_SHARE if cached is None or file.cached.name in cached else 1)
        if size >= SCAN_BYTES or index == len(files):
            yield group
            group, size = [], 0


def _power_of_two(amount: int, most: int) -> int:
    """Count the shares of `amount` that keep each within `most`, as a power of two so that bounds seldom move."""
    return 1 << (amount // most).bit_length()


def _merged(results: list[Settlement]) -> Settlement:
    whole = Settlement(totals=defaultdict(Totals), balances=defaultdict(SplitBalance))
    whole.findings = Findings.merged([result.findings for result in results])
    for result in results:
        for table, parts in result.parts.items():
            whole.parts[table] += parts
        for group, totals in result.totals.items():
            whole.totals[group].add(totals)
        for source, balance in result.balances.items():
            whole.balances[source].add(balance)
        whole.released += result.released
        whole.refused += result.refused
        whole.wanted_bytes += result.wanted_bytes
    return whole
