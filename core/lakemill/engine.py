"""Running one stage of one run: its lease, its cache and its record. Every orchestrator comes through here."""

import logging
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from types import ModuleType

from lakemill import extras, failures, retraining, secrets
from lakemill.artifacts import Champion
from lakemill.cache import CacheEntry
from lakemill.config import Config
from lakemill.erasures import finished_erasures
from lakemill.errors import LakemillError, UsageError
from lakemill.graph import Stage, ancestors, stage_named, stages_until
from lakemill.home import Home
from lakemill.runs import Run, RunSpec, StageRecord, stage_purpose
from lakemill.stage import Outcome, StageContext
from lakemill.storage import Location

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
    )
    return Run.create(home, spec)


def rejoin_run(config: Config, run_id: str) -> Run:
    """Open a run with the config that it pinned. The config as it is now supplies only `home` and the secrets."""
    spec = Run.open(Home.open(config, create=False), run_id).spec
    return Run(Home(Config.model_validate(secrets.restore(spec.config, config.plain()))), spec)


def run_stage(run: Run, stage: Stage) -> StageRecord:
    """Run a stage and store how it ended. Any failure is stored too, and raised as a LakemillError."""
    context = _context(run, stage)
    started = time.monotonic()

    def timed(record: StageRecord) -> StageRecord:
        return record.model_copy(update={"seconds": round(time.monotonic() - started, 2)})

    try:
        with run.home.lease(stage.name, stage_purpose(stage.name, run.spec.run_id)) as lease:
            run.save(stage.name, StageRecord(status="running"))
            record = timed(_perform(run, stage, replace(context, confirm_lease=lease.confirm)))
            run.save(stage.name, record)
    except (Exception, KeyboardInterrupt) as cause:
        error = failures.explain(cause, run.folder / f"{stage.name}-error.txt")
        with suppress(OSError, LakemillError):  # the disk may be full
            work = run.records().get(stage.name, StageRecord(status="failed")).work
            run.save(stage.name, timed(StageRecord(status="failed", error=str(error), work=work)))
        raise error from cause
    log.info("%-13s  %-7s %6.1f s  %s", stage.name, record.status, record.seconds, record.outcome.summary)
    return record


def _context(run: Run, stage: Stage) -> StageContext:
    if stage not in stages_until(run.spec.until):
        raise UsageError(f'Run "{run.spec.run_id}" was prepared to end with {run.spec.until}. Begin another run.')
    records = run.records()
    upstream: dict[str, Outcome] = {}
    for earlier in ancestors(stage):
        if earlier.name not in records or not records[earlier.name].done:
            raise UsageError(
                f'{stage.name} needs {earlier.name}, which has not succeeded in run "{run.spec.run_id}". '
                "Run that stage first."
            )
        upstream[earlier.name] = records[earlier.name].outcome
    pinned = upstream["prepare"].details if upstream else {}
    champion = Champion.model_validate(pinned["champion"]) if pinned.get("champion") else None
    pin_file = run.pin_file(stage.name)
    work = run.folder / "work" / stage.name
    return StageContext(
        home=run.home,
        run_id=run.spec.run_id,
        work=work,
        attempt=_new_attempt(work),
        forced=stage.name in run.spec.force,
        pinned=pin_file.read_json() if pin_file.exists() else None,
        upstream=upstream,
        champion=champion,
        parent=champion if pinned.get("continues") else None,
    )


def _perform(run: Run, stage: Stage, context: StageContext) -> StageRecord:
    if finished_erasures(run.home) != run.spec.erasures:
        raise UsageError("Documents were erased after this run began, and its results may hold them. Start a new run.")
    records = run.records()
    for name in stage.after:
        if records[name].halts:
            return _halted(stage, context, records[name].outcome.outputs["reason"])
    module = extras.load(stage.module)
    if stage.cached:
        return _perform_cached(run, stage, module, context)
    outcome = _attempt(module, context)
    return StageRecord(status="skipped" if outcome.idle else "cached" if outcome.reused else "ran", outcome=outcome)


def _perform_cached(run: Run, stage: Stage, module: ModuleType, context: StageContext) -> StageRecord:
    forced_by = run.spec.run_id if stage.name in run.spec.force else None
    entry = CacheEntry(run.home.stages / stage.name, module.VERSION, module.identity(context), forced_by)
    context = replace(context, work=entry.work, work_id=entry.work_id, attempt=_new_attempt(entry.work))
    manifest = entry.find()
    if manifest and (not hasattr(module, "reuse") or module.reuse(context, manifest.outcome)):
        entry.mark_latest()
        return StageRecord(status="cached", outcome=manifest.outcome, work=manifest.work)
    details = {}
    if stage.name == "train":
        fixed = {"tokenizer": context.upstream["fit_tokenizer"].content_id, **module.fixed_inputs(context)}
        if forced_by is None and (reason := retraining.reason_to_wait(context, fixed)):
            return _halted(stage, context, reason, summary=reason)
        details = {"fixed_inputs": fixed}

    changed = entry.changed_inputs()
    more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
    log.info("%-13s  started%s", stage.name, f"; changed: {', '.join(changed[:5])}{more}" if changed else "")
    run.save(stage.name, StageRecord(status="running", work=entry.work.uri))
    outcome = _attempt(module, context)
    completion = {"content_id": outcome.content_id or entry.work_id, "details": outcome.details | details}
    outcome = outcome.model_copy(update=completion)
    context.confirm_lease()
    entry.publish(run.spec.run_id, outcome)
    return StageRecord(status="skipped" if outcome.idle else "ran", outcome=outcome, work=entry.work.uri)


def _attempt(module: ModuleType, context: StageContext) -> Outcome:
    try:
        return module.run(context)
    except BaseException:
        with suppress(OSError, LakemillError):
            context.attempt.delete()
        raise


def _new_attempt(work: Location) -> Location:
    return work / f"attempt-{uuid.uuid4().hex[:12]}"


def _halted(stage: Stage, context: StageContext, reason: str, summary: str = "") -> StageRecord:
    outputs: dict[str, object] = {"reason": reason}
    if stage.name == "promote":
        outputs |= {"promoted": False, "champion": context.champion.version if context.champion else None}
    return StageRecord(status="skipped", outcome=Outcome(outputs=outputs, idle=True, summary=summary), halts=True)
