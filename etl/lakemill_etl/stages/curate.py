"""The `curate` stage: `raw` into `curated` and `dropped`."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pyiceberg.table import Table

from lakemill.errors import LakemillError, UsageError
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.stage import CachedStage, Erasing, StageContext
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome
from lakemill.storage.problems import Problem, Survey
from lakemill_etl.curation import job, limits
from lakemill_etl.curation.materials import CurationInputs, Materials, settings_identity
from lakemill_etl.curation.quality.stored import AppliedQuality, forget
from lakemill_etl.curation.redaction import text_version
from lakemill_etl.curation.result import CurationResult
from lakemill_etl.curation.settling import Settlement
from lakemill_etl.curation.split.assignment import VALIDATION
from lakemill_etl.curation.split.history import PROPERTY as HISTORY_PROPERTY
from lakemill_etl.curation.split.history import SplitHistory, read_history, write_history
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.result import LakeIngested, Landed, StreamIngested
from lakemill_etl.tables.catalog import CONFLICTS
from lakemill_etl.tables.parts import PartFile
from lakemill_etl.tables.store import CURATED_WITH, RAW_TAG, Tables, retrying

log = logging.getLogger(__name__)

# Raised when a released rule is corrected. It is no part of the fingerprint, so that a result that was right stays.
EDITION = 2
_TEXT_VERSION = "lakemill.text-version"  # in the summary of a snapshot of `curated`


class CurateDocuments(CachedStage[CurationInputs]):
    artifact = CurationResult
    version = 2
    needs_suites = True
    writes_tables = True
    chooses_held_out = True

    def pin(self, home: Home) -> CurationInputs:
        return Materials.read(home).pinned()

    def warnings(self, home: Home, pinned: CurationInputs) -> list[str]:
        return pinned.warnings

    def identity(self, context: StageContext[CurationInputs]) -> dict[str, Any]:
        config, pinned = context.config, context.pinned
        by_content = pinned.model_dump(include={"decontaminate", "custom_filters"})
        own = {s.name: settings_identity(config.curation_of(s)) for s in config.sources if s.curate.overrides()}
        texts = context.suites().texts()
        newer = {"suites": texts and digest(sorted(texts)), "sources": own, "files": pinned.others}
        return {
            "documents": {name: source.content_id for name, source in _landed(context).items()},
            "keyed": sorted(source.name for source in config.sources if source.kafka and source.kafka.keyed),
            "curate": settings_identity(config.curate) | by_content | {key: v for key, v in newer.items() if v},
            **({"chat": config.chat_sources} if config.chat_sources else {}),
            "rules": [1, text_version(config.curate.redact_pii)],
        }

    def identity_apart(self, context: StageContext[CurationInputs]) -> Any:
        """A variant's curation leaves no trace in the split's history, and so holds only until that moves on."""
        curated = Tables(context.home).find("curated") if _landed(context) else None
        held_out = context.production.read(CurationResult).held_out_id if context.production else None
        return [curated.properties.get(HISTORY_PROPERTY) if curated else None, held_out]

    def with_held_out_of(self, outcome: Outcome, production: Outcome) -> Outcome:
        theirs = production.read(CurationResult)
        held_out = theirs.model_dump(include={"held_out_id", "held_out_files"})
        held_out["held_out_snapshot_id"] = theirs.snapshot_id
        return outcome.holding(outcome.read(CurationResult).model_copy(update=held_out))

    def run(self, context: StageContext[CurationInputs]) -> Outcome:
        landed = _landed(context)
        if not landed:
            return _outcome(_nothing(context), digest([]))
        if not any(source.accepted for source in landed.values()):
            raise UsageError("No source has given a document yet. Add some, or look at `lakemill data dump rejects`.")
        tables = Tables(context.home)
        tables.add_new_columns()
        raw_snapshot_id, raw = _raw_parts(tables, landed)
        curated = tables.load("curated")
        history = read_history(tables, curated)
        version = text_version(context.config.curate.redact_pii)
        earlier = [] if context.forced else _earlier_parts(tables, curated, version)
        done, quality = _curated(context, tables, raw, history, earlier)
        reasons = done.findings.by_reason()
        kept, arrived = sum(t.documents for t in done.totals.values()), sum(s.accepted for s in landed.values())
        if kept + reasons.total() != arrived:
            raise LakemillError(
                f"{arrived:,} rows were ingested, but curation found {kept + reasons.total():,}: a source was "
                "read afresh meanwhile, or another program changed `raw`. Start a new run."
            )
        warnings = _warnings(context, done, quality)

        staged, properties = context.variant is not None, {}
        if staged:
            for part in done.parts["history"]:
                tables.discard(part)
        else:
            history = SplitHistory(parts=done.parts["history"], releases=history.releases + bool(done.released))
            properties = write_history(tables, history)
            properties |= ledgers.generation_after(curated, max(source.generation for source in landed.values()))
        with ledgers.writers_lease(tables):
            dropped_id = _replace(tables, tables.load("dropped"), done.parts["dropped"], {}, {}, staged)
            summary = {CURATED_WITH["raw"]: str(raw_snapshot_id), CURATED_WITH["dropped"]: str(dropped_id)}
            summary[_TEXT_VERSION] = version
            snapshot_id = _replace(tables, curated, done.parts["curated"], properties, summary, staged)

        groups = done.groups()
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
            edition=EDITION,
            quality=quality,
            boilerplate_bytes=sum(done.findings.boilerplate_bytes.values()),
            warnings=warnings,
        )
        return _outcome(result, digest([version, groups]), sum(group[2] for group in groups if group[1] == VALIDATION))

    def erase(self, stored: StoredResults, erasing: Erasing) -> None:
        forget(stored.home, erasing.doc_ids)

    def problems(self, stored: StoredResults, survey: Survey) -> Iterator[Problem]:
        from lakemill_etl.integrity import quality

        return quality.problems(stored.home)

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
        if result.edition < EDITION and not _is_still_right(context, tables, outcome):
            log.info("The stored result has a fault that this release corrects, so curation runs again.")
            return False
        for table, snapshot_id in wanted:
            if table.metadata.current_snapshot_id != snapshot_id and context.variant is None:
                with tables.errors():
                    table.manage_snapshots().set_current_snapshot(snapshot_id).commit()
        return True


def _curated(
    context: StageContext[CurationInputs],
    tables: Tables,
    raw: dict[str, list[PartFile]],
    history: SplitHistory,
    earlier: list[PartFile],
) -> tuple[Settlement, list[AppliedQuality]]:
    materials = Materials.read(context.home)
    if materials.pinned() != context.pinned:
        raise LakemillError(
            "An evaluation file, a custom filter, a blocklist or an example changed after this run began. "
            "Start a new run."
        )
    inputs = job.Inputs(
        _landed(context),
        raw,
        history.parts,
        earlier,
        protected=list(context.suites().texts()),
        afresh=context.forced and context.variant is None,
        for_variant=context.variant is not None,
        scored_on=context.production.read(CurationResult).held_out_files if context.production else [],
    )
    return job.curate(tables, materials, inputs)


def _is_still_right(context: StageContext[CurationInputs], tables: Tables, outcome: Outcome) -> bool:
    """Check, once, that today's rules give the result of an earlier edition. Nothing is committed."""
    marker, result = context.work / f"right-in-edition-{EDITION}", outcome.read(CurationResult)
    if marker.exists():
        return True
    log.info("Checking the curation of an earlier release against today's rules, once.")
    curated = tables.load("curated")
    earlier, raw = tables.parts(curated, result.snapshot_id), _raw_parts(tables, _landed(context))[1]
    done, _ = _curated(context, tables, raw, read_history(tables, curated), earlier)
    for part in {part for parts in done.parts.values() for part in parts} - set(earlier):
        tables.discard(part)
    if is_right := digest([text_version(context.config.curate.redact_pii), done.groups()]) == outcome.content_id:
        marker.write_bytes(b"")
    return is_right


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
    landed = context.result(LakeIngested).sources | context.result(StreamIngested).sources
    wanted = {source.name for source in context.config.sources if not source.indexed}  # a variant may leave some out
    return {name: source for name, source in landed.items() if name in wanted}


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
    tables: Tables,
    table: Table,
    parts: list[PartFile],
    properties: dict[str, str],
    summary: dict[str, str],
    staged: bool,
) -> int:
    before, after = set(tables.parts(table)), set(parts)
    try:
        added = [part for part in parts if part not in before]
        return tables.commit(table, added, before - after, properties, summary, staged=staged)
    except CONFLICTS as error:
        raise LakemillError(
            f"Another writer changed {'.'.join(table.name())} during curation. Run it again."
        ) from error


def _warnings(context: StageContext[CurationInputs], done: Settlement, quality: list[AppliedQuality]) -> list[str]:
    """Log what the user should know of this result, and return it for the closing summary."""
    if done.refused > 1:
        log.info(
            "%d documents stay in the train split whatever validation_fraction says: they were in it.", done.refused
        )
    kept, kept_bytes = Counter[str](), Counter[str]()
    for (source, _), totals in done.totals.items():
        kept[source] += totals.documents
        kept_bytes[source] += totals.text_bytes
    warnings = [text for each in quality for text in (*each.warnings(), *limits.drift(each, done.findings))]
    warnings += limits.losses(context.config, done.findings, kept, kept_bytes)
    for warning in warnings:
        log.warning("%s", warning)
    return warnings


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
    if accuracies := dict.fromkeys(f"{each.accuracy:.1%}" for each in result.quality if each.accuracy is not None):
        summary += f"; the quality filter's accuracy is {' and '.join(accuracies)}"
    return Outcome.of(result, content_id=content_id, summary=summary)
