"""Curation's Spark jobs, from the files of `raw` to uncommitted files of `curated` and `dropped`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.errors import UsageError
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill_etl.curation import scanning, settling, writing
from lakemill_etl.curation.annotators.examining import Examiner
from lakemill_etl.curation.boilerplate import counting
from lakemill_etl.curation.dedup import components
from lakemill_etl.curation.findings import Findings
from lakemill_etl.curation.limits import check_dropped
from lakemill_etl.curation.materials import Materials
from lakemill_etl.curation.plan import CurationPlan
from lakemill_etl.curation.quality import teaching
from lakemill_etl.curation.quality.stored import AppliedQuality
from lakemill_etl.curation.quality.teaching import QualityFilter
from lakemill_etl.curation.rawfiles import RawFile, in_groups
from lakemill_etl.curation.scanning import Route, Scanner
from lakemill_etl.curation.settling import Settlement, Totals
from lakemill_etl.curation.split.assignment import SplitBalance, fill_empty_splits, reserved_among
from lakemill_etl.ingestion.result import Landed
from lakemill_etl.spark.jobs import Blocks, Buckets
from lakemill_etl.tables.parts import PartFile, read_part
from lakemill_etl.tables.store import Tables

RANGE_BYTES = 32 << 20  # one range is sorted in an executor's memory
BUCKET_ROWS = 1 << 18  # one bucket is sorted there too
_ROW_BYTES = 250  # a row's size without its text
_CACHED_SHARE = 1 / 16  # the share of the work on a file that remains when its columns are cached
_FETCHED_FILES = 16  # the most files of `raw` that one task fetches text from
_RANGES_A_COUNT = 4  # the lines of so many ranges' text are counted in one bucket


@dataclass(frozen=True)
class Inputs:
    landed: Mapping[str, Landed]
    raw: Mapping[str, list[PartFile]]
    history: list[PartFile]
    earlier: list[PartFile]  # files of `curated` to reuse, as far as they are still right
    protected: Sequence[str]  # the reference text and the tasks
    afresh: bool  # ignore the cached columns
    for_variant: bool = False  # delete and settle nothing that a later curation would find
    scored_on: Sequence[str] = ()  # files of documents that must stay held out


def curate(tables: Tables, materials: Materials, inputs: Inputs) -> tuple[Settlement, list[AppliedQuality]]:
    home, files = tables.home, _raw_files(tables.home, inputs)
    plan = _plan(tables, inputs, files)
    rows = {name: source.accepted for name, source in inputs.landed.items()}
    sections = (each for each in materials.quality if any(map(rows.get, each.sources)))
    quality = [QualityFilter(home, each, files, rows, settles=not inputs.for_variant) for each in sections]
    examiners = materials.examiners(inputs.protected, quality)
    scanner = Scanner(examiners, _cuts_name(inputs, examiners, files))
    cached = _tidied_cache(home, scanner, files, inputs)
    if counted := [file for file in files if examiners[file.source].settings.boilerplate]:
        _find_boilerplate(home, plan, scanner, counted, cached)
    if waiting := [each for each in quality if each.needs_threshold]:
        _find_thresholds(_sender(home, plan, scanner, files, cached), plan, waiting)
    buckets = _sorted_out(tables, plan, _sender(home, plan, scanner, files, cached), inputs.history)
    result, wanted = _settled(tables, plan, buckets, _doc_ids(home, inputs.scored_on))
    result.parts["curated"] += _written(plan, result, wanted)
    return result, [each.applied() for each in quality]


def _raw_files(home: Home, inputs: Inputs) -> list[RawFile]:
    keyed = {source.name for source in home.config.sources if source.kafka and source.kafka.keyed}
    chat = home.config.chat_sources
    parts = [(name, part) for name in sorted(inputs.raw) for part in inputs.raw[name]]
    return [
        RawFile(
            number=number,
            source=name,
            location=home.locate(part.uri),
            size=part.size,
            cached=home.cache / "examined" / digest([part.uri, "chat"] if name in chat else part.uri),
            ends=inputs.landed[name].ends,
            keyed=name in keyed,
            is_chat=name in chat,
        )
        for number, (name, part) in enumerate(parts)
    ]


def _plan(tables: Tables, inputs: Inputs, files: list[RawFile]) -> CurationPlan:
    home, landed = tables.home, inputs.landed.values()
    rows = max(sum(source.accepted for source in landed), sum(part.rows for part in inputs.history))
    ranges = _power_of_two(sum(source.text_bytes for source in landed) + rows * _ROW_BYTES, RANGE_BYTES)
    return CurationPlan(
        settings=home.config.curate,
        ranges=ranges,
        buckets=min(_power_of_two(rows, BUCKET_ROWS), ranges),
        raw=[file.location for file in files],
        earlier=[(part, home.locate(part.uri)) for part in inputs.earlier],
        folders={
            "curated": tables.data("curated"),
            "dropped": tables.data("dropped"),
            "history": tables.folder("curated") / "splits",
        },
    )


def _cuts_name(inputs: Inputs, examiners: Mapping[str, Examiner], files: list[RawFile]) -> str:
    """Name the boilerplate of all the sources that have it removed: any change to their rows may change any cut."""
    sources = [
        [name, source.content_id, source.ends, any(file.keyed for file in files if file.source == name), rule.plain()]
        for name, source in sorted(inputs.landed.items())
        if (rule := examiners[name].settings.boilerplate)
    ]
    return "cuts-" + digest([counting.VERSION, counting.LINES_CACHE, sources])[:16]


def _tidied_cache(home: Home, scanner: Scanner, files: list[RawFile], inputs: Inputs) -> dict[int, set[str]]:
    """Delete the cache files that production has no use for. Returns the names of the others, by file number."""
    wanted = {
        source: {*each.cache_names(), *([counting.LINES_CACHE, scanner.cuts_name] if each.settings.boilerplate else ())}
        for source, each in scanner.examiners.items()
    }
    by_prefix, found = {file.cached.name: file for file in files}, defaultdict(set)
    for stored in (home.cache / "examined").children():
        prefix, _, name = stored.name.removesuffix(".parquet").partition("-")
        if not inputs.afresh and (file := by_prefix.get(prefix)) and name in wanted[file.source]:
            found[file.number].add(name)
        elif not inputs.for_variant:
            stored.delete()
    return found


def _find_boilerplate(
    home: Home, plan: CurationPlan, scanner: Scanner, files: list[RawFile], cached: dict[int, set[str]]
) -> None:
    spark, name = home.config.spark, scanner.cuts_name
    if all(name in cached[file.number] for file in files) and counting.has_cuts(spark, files, name):
        return
    examiners = {file.source: scanner.examiners[file.source] for file in files}
    shares = ((file, 1 / 4 if counting.LINES_CACHE in cached[file.number] else 1) for file in files)
    job = counting.Counting(
        groups=list(in_groups(shares)),
        settings={source: rule for source, each in examiners.items() if (rule := each.settings.boilerplate)},
        beside={source: each.of_all_rows for source, each in examiners.items()},
        buckets=max(plan.ranges // _RANGES_A_COUNT, plan.buckets),
        cuts_name=name,
    )
    counting.write_cuts(spark, job)


RowSender = Callable[[Route], Blocks]


def _sender(
    home: Home, plan: CurationPlan, scanner: Scanner, files: list[RawFile], cached: dict[int, set[str]]
) -> RowSender:
    """Make a function that sends all rows, with their facts, along a route. The first such scan fills the cache."""
    by_key: list[Buckets] = []
    needed = {source: each.usual_cache_names() for source, each in scanner.examiners.items()}

    def scanned(route: Route, *, keyed: bool) -> Blocks:
        some = [file for file in files if file.keyed == keyed]
        shares = [(file, _CACHED_SHARE if needed[file.source] <= cached[file.number] else 1) for file in some]
        for file in some:
            cached[file.number] |= needed[file.source]
        groups = list(in_groups(sorted(shares, key=lambda pair: -pair[1])))  # the slow ones start first
        return Buckets.scatter(home.config.spark, partial(scanning.scan, scanner, route), groups)

    def send(route: Route) -> Blocks:
        blocks = scanned(route, keyed=False)
        if not by_key and any(file.keyed for file in files):
            by_key.append(Buckets(scanned(partial(scanning.by_update_key, plan.buckets), keyed=True), plan.buckets))
        return blocks.union(by_key[0].rescatter(partial(scanning.after_updates, route))) if by_key else blocks

    return send


def _find_thresholds(send: RowSender, plan: CurationPlan, filters: list[QualityFilter]) -> None:
    shares = {source: each.ranked_share for each in filters for source in each.section.sources}
    ranked = Buckets(send(partial(teaching.ranked_rows, shares, plan.settings.exclude)), 1)
    groups = [each.section.sources for each in filters]
    [found] = ranked.reduce("Scoring documents", partial(teaching.distinct_scores, groups))
    for each, scores in zip(filters, found, strict=True):
        each.set_threshold(scores)


def _sorted_out(tables: Tables, plan: CurationPlan, send: RowSender, history: list[PartFile]) -> Buckets:
    """Bucket all rows by doc_id, together with their split history and the winners among their duplicates."""
    labels = None
    if plan.settings.dedup != "none":
        bands = Buckets(send(partial(scanning.by_band, plan.buckets, plan.settings.exclude)), plan.buckets)
        labels = components.labelled("Examining documents", bands, plan.buckets)
    blocks = send(partial(scanning.by_doc_id, plan.buckets))
    if files := [tables.home.locate(part.uri) for part in history]:
        blocks = blocks.union(Buckets.scatter(tables.home.config.spark, partial(scanning.scan_history, plan), files))
    buckets = Buckets(blocks, plan.buckets)
    if labels is None:
        return buckets
    clusters = Buckets(buckets.plus(labels).rescatter(partial(settling.gather_clusters, plan)), plan.buckets)
    return buckets.plus(clusters.rescatter(partial(settling.name_winners, plan)))


def _written(plan: CurationPlan, result: Settlement, wanted: Blocks) -> list[PartFile]:
    """Write the files that `curated` lacks: earlier ones less the rows that go, and new ones with text from `raw`."""
    parts: list[list[PartFile]] = []
    if result.trimmed_bytes:
        tasks = min(_power_of_two(result.trimmed_bytes, 2 * RANGE_BYTES), plan.ranges)
        parts += Buckets(wanted, tasks).reduce("Rewriting curated documents", partial(writing.trim, plan))
    if result.wanted_bytes:
        writers = min(_power_of_two(result.wanted_bytes, RANGE_BYTES), plan.ranges)
        readers = min(max(writers, len(plan.raw) // _FETCHED_FILES), len(plan.raw))
        fetched = Buckets(Buckets(wanted, readers).rescatter(partial(writing.fetch, plan, writers)), writers)
        parts += fetched.reduce("Writing curated documents", partial(writing.write, plan))
    return [part for some in parts for part in some]


def _doc_ids(home: Home, files: Sequence[str]) -> pa.ChunkedArray:
    batches = (rows["doc_id"].cast(pa.string()) for uri in files for rows in read_part(home.locate(uri), ["doc_id"]))
    return pa.chunked_array([chunk for batch in batches for chunk in batch.chunks], pa.string())


def _settled(
    tables: Tables, plan: CurationPlan, buckets: Buckets, scored_on: pa.ChunkedArray
) -> tuple[Settlement, Blocks]:
    plan = replace(plan, chosen=reserved_among(scored_on, plan.settings.validation_fraction))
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
        moves = fill_empty_splits(result.balances)
        moves = {doc_id: state for doc_id, state in moves.items() if pc.index(scored_on, doc_id).as_py() < 0}
        if final := not moves:
            return result, wanted
    finally:
        for part in () if final else result.parts["dropped"] + result.parts["history"]:
            tables.discard(part)
    again = partial(settling.settle, replace(plan, chosen={**plan.chosen, **moves}))
    results, wanted = buckets.reduce_and_scatter("Holding documents out", again)
    return _merged(results), wanted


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
        whole.trimmed_bytes += result.trimmed_bytes
    return whole
