"""The `curate` stage: `raw` into `curated` and `dropped`."""

import logging
from typing import Any

from pyiceberg.table import Table

from lakemill.errors import LakemillError, UsageError
from lakemill.pipeline.stage import CachedStage, StageContext
from lakemill.storage.artifacts import Record
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome
from lakemill_etl.curation import job
from lakemill_etl.curation.annotators import examining
from lakemill_etl.curation.annotators.custom import CustomFilter
from lakemill_etl.curation.annotators.evaluation_files import evaluation_items
from lakemill_etl.curation.annotators.examining import Examiner
from lakemill_etl.curation.redaction import text_version
from lakemill_etl.curation.result import CurationResult
from lakemill_etl.curation.split.assignment import VALIDATION
from lakemill_etl.curation.split.history import SplitHistory, read_history, write_history
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.result import LakeIngested, Landed, StreamIngested
from lakemill_etl.tables.catalog import CONFLICTS
from lakemill_etl.tables.parts import PartFile
from lakemill_etl.tables.store import CURATED_WITH, RAW_TAG, Tables, retrying

log = logging.getLogger(__name__)

_TEXT_VERSION = "lakemill.text-version"  # in the summary of a snapshot of `curated`


class CurationInputs(Record):
    """The content ids of what stands behind the config's paths."""

    decontaminate: str  # of the evaluation text
    custom_filters: list[str]  # of each filter's code


class CurateDocuments(CachedStage[CurationInputs]):
    artifact = CurationResult
    version = 2
    needs_suites = True
    writes_tables = True

    def pin(self, home: Home) -> CurationInputs:
        settings = home.config.curate
        if settings.languages:
            from lakemill_etl.curation.annotators.languages import check_codes

            check_codes(settings.languages)
        return _pinned(evaluation_items(home), [CustomFilter.load(path) for path in settings.custom_filters])

    def identity(self, context: StageContext[CurationInputs]) -> dict[str, Any]:
        settings = context.config.curate
        unused = set() if settings.filters == "gopher" else {"gopher"}
        by_content = context.pinned.model_dump() | {"exclude": digest(sorted(settings.exclude))}
        if texts := context.suites().texts():
            by_content["suites"] = digest(sorted(texts))
        return {
            "documents": {name: source.content_id for name, source in _landed(context).items()},
            "keyed": sorted(source.name for source in context.config.sources if source.kafka and source.kafka.keyed),
            "curate": settings.hashed(exclude=unused) | by_content,
            "rules": [examining.VERSION, text_version(settings.redact_pii)],
        }

    def run(self, context: StageContext[CurationInputs]) -> Outcome:
        landed = _landed(context)
        if not landed:
            return _outcome(_nothing(context), digest([]))
        if not any(source.accepted for source in landed.values()):
            raise UsageError("No source has given a document yet. Add some, or look at `lakemill data dump rejects`.")
        tables = Tables(context.home)
        raw_snapshot_id, raw = _raw_parts(tables, landed)
        curated = tables.load("curated")
        history = read_history(tables, curated)
        version = text_version(context.config.curate.redact_pii)
        earlier = [] if context.forced else _earlier_parts(tables, curated, version)
        done = job.curate(tables, _examiner(context), landed, raw, history.parts, earlier, afresh=context.forced)
        reasons = done.findings.by_reason()
        kept, arrived = sum(t.documents for t in done.totals.values()), sum(s.accepted for s in landed.values())
        if kept + reasons.total() != arrived:
            raise LakemillError(
                f"{arrived:,} rows were ingested, but curation found {kept + reasons.total():,}: a source was "
                "read afresh meanwhile, or another program changed `raw`. Start a new run."
            )
        _warn(context, done.refused, {source for source, _ in done.totals})

        history = SplitHistory(parts=done.parts["history"], releases=history.releases + bool(done.released))
        properties = write_history(tables, history)
        properties |= ledgers.generation_after(curated, max(source.generation for source in landed.values()))
        with ledgers.writers_lease(tables):
            dropped_id = _replace(tables, tables.load("dropped"), done.parts["dropped"], {}, {})
            companions = {CURATED_WITH["raw"]: str(raw_snapshot_id), CURATED_WITH["dropped"]: str(dropped_id)}
            snapshot_id = _replace(
                tables, curated, done.parts["curated"], properties, companions | {_TEXT_VERSION: version}
            )

        groups = sorted((*group, totals.documents, totals.id_sums) for group, totals in done.totals.items())
        held_out = sorted(
            (p.partition, p.id_range, p.uri) for p in done.parts["curated"] if p.partition[1] == VALIDATION
        )
        text_bytes: dict[str, dict[str, int]] = {}
        for (source, split), totals in sorted(done.totals.items()):
            text_bytes.setdefault(source, {})[split] = totals.text_bytes
        result = CurationResult(
            input=arrived,
            kept=kept,
            dropped=dict(sorted(reasons.items())),
            table=f"{tables.namespace}.curated",
            snapshot_id=snapshot_id,
            raw_snapshot_id=raw_snapshot_id,
            kafka_offsets={name: source.offsets for name, source in landed.items() if source.offsets is not None},
            held_out_id=digest([version, [group for group in groups if group[1] == VALIDATION]]),
            held_out_files=[uri for _, _, uri in held_out],
            dropped_snapshot_id=dropped_id,
            releases=history.releases,
            text_bytes=text_bytes,
            findings=done.findings,
        )
        return _outcome(result, digest([version, groups]), sum(group[2] for group in groups if group[1] == VALIDATION))

    def reuse(self, context: StageContext[CurationInputs], outcome: Outcome) -> bool:
        result = outcome.read(CurationResult)
        if result.snapshot_id is None or result.dropped_snapshot_id is None:
            return True
        tables = Tables(context.home)
        wanted = [(tables.load("dropped"), result.dropped_snapshot_id), (tables.load("curated"), result.snapshot_id)]
        if not all(table.snapshot_by_id(snapshot_id) for table, snapshot_id in wanted):
            return False
        # Some of its held-out documents may have been trained on since.
        if read_history(tables, wanted[1][0]).releases != result.releases:
            return False
        stored = _stored_sizes(tables)
        for part in tables.parts(*wanted[1]):
            if part.uri.startswith(tables.data("curated").uri) and stored.get(part.uri) != part.size:
                log.info("%s is missing or cut short, so curation runs again.", part.uri)
                return False
        for table, snapshot_id in wanted:
            if table.metadata.current_snapshot_id != snapshot_id:
                with tables.errors():
                    table.manage_snapshots().set_current_snapshot(snapshot_id).commit()
        return True


def _pinned(items: list[str], custom: list[CustomFilter]) -> CurationInputs:
    return CurationInputs(decontaminate=digest(items), custom_filters=[each.version for each in custom])


def _examiner(context: StageContext[CurationInputs]) -> Examiner:
    settings, items = context.config.curate, evaluation_items(context.home)
    custom, overlap = [CustomFilter.load(path) for path in settings.custom_filters], None
    if _pinned(items, custom) != context.pinned:
        raise LakemillError("An evaluation file or a custom filter changed after this run began. Start a new run.")
    protected = sorted({*items, *context.suites().texts()})
    if settings.decontaminate or protected:
        from lakemill_etl.curation.annotators.overlap import SHORTEST_ITEM, Overlap  # numba takes a second to load

        overlap = Overlap.of(protected, settings.decontaminate_words)
        asked_for = overlap if protected == items else Overlap.of(items, settings.decontaminate_words)
        if settings.decontaminate and not asked_for.ngrams:
            raise UsageError(
                f"No text in the files of curate.decontaminate has {min(SHORTEST_ITEM, settings.decontaminate_words)} "
                "words, so nothing could match. Check the files, or lower curate.decontaminate_words."
            )
    return Examiner(settings, tuple(custom), overlap, digest(protected))


def _earlier_parts(tables: Tables, curated: Table, version: str) -> list[PartFile]:
    """List the table's present files that are whole and hold this version of the text."""
    snapshot = curated.current_snapshot()
    if not (snapshot and snapshot.summary and snapshot.summary.get(_TEXT_VERSION) == version):
        return []
    stored = _stored_sizes(tables)
    return [part for part in tables.parts(curated) if stored.get(part.uri) == part.size]


def _stored_sizes(tables: Tables) -> dict[str, int]:
    return {info.uri: info.size for info in tables.data("curated").walk()}


def _landed(context: StageContext[CurationInputs]) -> dict[str, Landed]:
    return context.result(LakeIngested).sources | context.result(StreamIngested).sources


def _raw_parts(tables: Tables, landed: dict[str, Landed]) -> tuple[int, dict[str, list[PartFile]]]:
    """Tag the snapshot of `raw` to curate, and return it with each source's files in it."""

    def tag() -> tuple[Table, int]:
        raw = tables.load("raw")
        snapshot_id, older = raw.metadata.current_snapshot_id, {}
        for name, source in landed.items():
            if source.ends is None and ledgers.read_ledger(tables, raw, name).content_id != source.content_id:
                older[name] = source.snapshot_id  # a later run has changed this source since
        if older:
            snapshots = [raw.snapshot_by_id(source.snapshot_id or 0) for source in landed.values()]
            if not all(snapshots):
                raise LakemillError("The snapshot of `raw` that this run ingested has expired. Start a new run.")
            snapshot_id = max((s.sequence_number or 0, s.snapshot_id) for s in snapshots if s)[1]
            pinned.update(older)
        assert snapshot_id is not None
        if f"{RAW_TAG}{snapshot_id}" not in raw.refs():
            with tables.errors():
                raw.manage_snapshots().create_tag(snapshot_id, f"{RAW_TAG}{snapshot_id}").commit()
        return raw, snapshot_id

    pinned: dict[str, int | None] = {}
    with ledgers.writers_lease(tables):
        raw, snapshot_id = retrying(tag)
    listings = {snapshot: tables.parts(raw, snapshot) for snapshot in {snapshot_id, *pinned.values()}}
    return snapshot_id, {
        name: [part for part in listings[pinned.get(name, snapshot_id)] if part.partition[0] == name] for name in landed
    }


def _replace(
    tables: Tables, table: Table, parts: list[PartFile], properties: dict[str, str], summary: dict[str, str]
) -> int:
    before, after = set(tables.parts(table)), set(parts)
    try:
        return tables.commit(table, [part for part in parts if part not in before], before - after, properties, summary)
    except CONFLICTS as error:
        raise LakemillError(
            f"Another writer changed {'.'.join(table.name())} during curation. Run it again."
        ) from error


def _warn(context: StageContext[CurationInputs], refused: int, present: set[str]) -> None:
    if refused > 1:
        log.info("%d documents stay in the train split whatever validation_fraction says: they were in it.", refused)
    for source in context.config.sources:
        if not source.indexed and source.name not in present:
            log.warning('Source "%s" has no documents after curation.', source.name)


def _nothing(context: StageContext[CurationInputs]) -> CurationResult:
    return CurationResult(
        input=0,
        kept=0,
        dropped={},
        table=f"{context.config.name}.curated",
        snapshot_id=None,
        raw_snapshot_id=None,
        held_out_id=digest([]),
        held_out_files=[],
    )


def _outcome(result: CurationResult, content_id: str, held_out: int = 0) -> Outcome:
    summary = f"{result.kept:,} documents kept ({held_out:,} held out), {result.input - result.kept:,} dropped"
    return Outcome.of(result, content_id=content_id, summary=summary)
