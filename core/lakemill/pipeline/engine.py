"""Running one stage of one run: its lease, its cache and its record. Every orchestrator comes through here."""

import logging
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from typing import Any

from lakemill import extras, secrets
from lakemill.config import Config
from lakemill.errors import LakemillError, UsageError
from lakemill.lineage.erasures import finished_erasures
from lakemill.pipeline import failures
from lakemill.pipeline.cache import CacheEntry
from lakemill.pipeline.graph import STAGES, StageSpec, ancestors, stage_named, stages_until
from lakemill.pipeline.pins import read_pin
from lakemill.pipeline.runs import Run, RunSpec, StageRecord, stage_purpose
from lakemill.pipeline.stage import CachedStage, Stage, StageContext
from lakemill.pipeline.stage_loading import load_stage
from lakemill.pipeline.suites import pinned_suites
from lakemill.pipeline.verifying import diagnose
from lakemill.providers.loading import load_etl, name_documents
from lakemill.storage import Location, fencing
from lakemill.storage.artifacts import Prepared
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome

log = logging.getLogger(__name__)


def begin_run(config: Config, run_id: str, until: str | None = None, force: Sequence[str] = ()) -> Run:
    planned = stages_until(until)
    for name in force:
        if stage_named(name) not in planned:
            raise UsageError(f"--force {name} cannot apply, since the run ends with {until}. Drop one of the two.")
    if not run_id.strip() or not run_id.isprintable():
        raise UsageError("A run id should be printable text, and not empty.")
    home = Home.open(config)
    spec = RunSpec(
        run_id=run_id,
        started=datetime.now(UTC),
        config=secrets.hide(config.plain()),
        until=until,
        force=list(force),
        erasures=finished_erasures(home),
        stages=[stage.name for stage in STAGES],
    )
    return Run.create(home, spec)


def rejoin_run(config: Config, run_id: str) -> Run:
    """Open a run with the config that it pinned. The config as it is now supplies only `home` and the secrets."""
    spec = Run.open(Home.open(config, create=False), run_id).spec
    return Run(Home(Config.model_validate(secrets.restore(spec.config, config.plain()))), spec)


def run_stage(run: Run, spec: StageSpec) -> StageRecord:
    """Run a stage and store how it ended. Any failure is stored too, and raised as a LakemillError."""
    if spec not in run.stages:  # an upgraded orchestrator asks an older run for it
        reason = f"{spec.name} was added to lakemill after this run began"
        log.info("%s, so it is skipped.", reason)
        return StageRecord(status="skipped", outcome=Outcome(outputs={"reason": reason}, idle=True, summary=reason))
    earlier = _earlier_records(run, spec)
    started = time.monotonic()

    def timed(record: StageRecord) -> StageRecord:
        return record.model_copy(update={"seconds": round(time.monotonic() - started, 2)})

    report = run.folder / f"{spec.name}-error.txt"
    try:
        with run.home.lease(spec.name, stage_purpose(spec.name, run.spec.run_id)) as lease:
            try:
                run.save(spec.name, _running())
                record = timed(_perform(run, spec, earlier, lease.confirm))
                run.save(spec.name, record)
            except (Exception, KeyboardInterrupt) as cause:
                error = failures.explain(cause, report)
                error = diagnose(run.home, cause) or error
                with suppress(OSError, LakemillError):  # the disk may be full, or the record a successor's
                    work = run.records().get(spec.name, StageRecord(status="failed")).work
                    run.save(spec.name, timed(StageRecord(status="failed", error=str(error), work=work)))
                raise error from cause
    except (Exception, KeyboardInterrupt) as cause:
        raise failures.explain(cause, report) from cause  # without the lease, the record is not this attempt's to write
    log.info("%-13s  %-7s %6.1f s  %s", spec.name, record.status, record.seconds, record.outcome.summary)
    return record


def _running(work: str | None = None) -> StageRecord:
    return StageRecord(status="running", work=work, attempt=uuid.uuid4().hex[:12])


def _earlier_records(run: Run, spec: StageSpec) -> dict[str, StageRecord]:
    """Return the records of the stages that this one waits for, or refuse if it cannot start yet."""
    if spec not in run.planned:
        raise UsageError(f'Run "{run.spec.run_id}" was prepared to end with {run.spec.until}. Begin another run.')
    records, needed = run.records(), [stage.name for stage in ancestors(spec) if stage in run.stages]
    for name in needed:
        if name not in records or not records[name].done:
            raise UsageError(
                f'{spec.name} needs {name}, which has not succeeded in run "{run.spec.run_id}". Run that stage first.'
            )
    return {name: records[name] for name in needed}


def _perform(
    run: Run, spec: StageSpec, earlier: dict[str, StageRecord], confirm_lease: Callable[[], None]
) -> StageRecord:
    if finished_erasures(run.home) != run.spec.erasures:
        raise UsageError("Documents were erased after this run began, and its results may hold them. Start a new run.")
    stage = load_stage(spec)
    context = replace(_context(run, spec, stage, earlier), confirm_lease=confirm_lease)
    for record in earlier.values():
        if record.halts:
            return _halted(stage, context, record.outcome.outputs["reason"])
    extras.require_for(spec.code)
    if isinstance(stage, CachedStage):
        return _perform_cached(run, spec, stage, context)
    outcome = _attempt(stage, context)
    return StageRecord(status="skipped" if outcome.idle else "cached" if outcome.reused else "ran", outcome=outcome)


def _context(run: Run, spec: StageSpec, stage: Stage[Any], earlier: dict[str, StageRecord]) -> StageContext[Any]:
    upstream = {name: record.outcome for name, record in earlier.items()}
    prepared = Prepared() if spec.begins_run else upstream[Prepared.stage].read(Prepared)
    work = run.folder / "work" / spec.name
    return StageContext(
        home=run.home,
        run_id=run.spec.run_id,
        work=work,
        attempt=_new_attempt(work),
        started=run.spec.started,
        forced=spec.name in run.spec.force,
        pinned=read_pin(run, spec.name, stage.pin_format),
        upstream=upstream,
        champion=prepared.champion,
        parent=prepared.parent,
        suites=cache(lambda: pinned_suites(run)),
        data_report=lambda: load_etl().data_report(run.home, upstream),
        name_documents=name_documents,
    )


def _perform_cached(run: Run, spec: StageSpec, stage: CachedStage[Any], context: StageContext[Any]) -> StageRecord:
    forced_by = run.spec.run_id if context.forced else None
    entry = CacheEntry(run.home.stages / spec.name, stage.version, stage.identity(context), forced_by)
    context = replace(context, work=entry.work, work_id=entry.work_id, attempt=_new_attempt(entry.work))
    manifest = entry.find()
    if manifest and stage.reuse(context, manifest.outcome):
        entry.mark_latest()
        return StageRecord(status="cached", outcome=manifest.outcome, work=manifest.work)
    if not context.forced and (reason := stage.reason_to_skip(context)):
        return _halted(stage, context, reason, summary=reason)

    changed = entry.changed_inputs()
    more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
    log.info("%-13s  started%s", spec.name, f"; changed: {', '.join(changed[:5])}{more}" if changed else "")
    run.save(spec.name, _running(entry.work.uri))
    outcome = _attempt(stage, context)
    outcome = outcome.model_copy(update={"content_id": outcome.content_id or entry.work_id})
    context.confirm_lease()
    entry.publish(run.spec.run_id, outcome)
    return StageRecord(status="skipped" if outcome.idle else "ran", outcome=outcome, work=entry.work.uri)


def _attempt(stage: Stage[Any], context: StageContext[Any]) -> Outcome:
    """Run the stage, and leave no half-written attempt behind if it fails."""
    try:
        return stage.run(context)
    except BaseException:
        with suppress(OSError, LakemillError), fencing.unfenced():
            context.attempt.delete()
        raise


def _new_attempt(work: Location) -> Location:
    return work / f"attempt-{uuid.uuid4().hex[:12]}"


def _halted(stage: Stage[Any], context: StageContext[Any], reason: str, summary: str = "") -> StageRecord:
    """Make the record of a skipped stage, which also skips every stage that waits for it."""
    outputs = {"reason": reason} | stage.outputs_when_skipped(context)
    return StageRecord(status="skipped", outcome=Outcome(outputs=outputs, idle=True, summary=summary), halts=True)
