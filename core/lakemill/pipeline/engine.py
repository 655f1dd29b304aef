"""Running one stage of one run: its lease, its cache and its record. Every orchestrator comes through here."""

import logging
import time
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
from lakemill.pipeline.caching import attempt, halted, new_attempt, perform_cached
from lakemill.pipeline.graph import STAGES, StageSpec, ancestors, stage_named, stages_until
from lakemill.pipeline.pins import read_pin
from lakemill.pipeline.runs import Run, RunSpec, StageRecord, stage_purpose
from lakemill.pipeline.stage import CachedStage, Stage, StageContext
from lakemill.pipeline.stage_loading import load_stage
from lakemill.pipeline.suites import pinned_suites
from lakemill.pipeline.turns import turn
from lakemill.pipeline.variants import PRODUCTION_PIN
from lakemill.pipeline.verifying import diagnose
from lakemill.providers.loading import load_etl, name_documents
from lakemill.storage.artifacts import Prepared
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome
from lakemill.storage.variants import Variant

log = logging.getLogger(__name__)


def begin_run(
    config: Config,
    run_id: str,
    until: str | None = None,
    force: Sequence[str] = (),
    *,
    variant: Variant | None = None,
    given: Sequence[str] = (),
    config_file_id: str | None = None,
) -> Run:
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
        variant=variant,
        given=list(given),
        config_file_id=config_file_id,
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
        with turn(run.home, spec, run.spec.variant, stage_purpose(spec.name, run.spec.run_id)) as lease:
            try:
                run.save(spec.name, StageRecord.running())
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
            return halted(stage, context, record.outcome.outputs["reason"])
    extras.require_for(spec.code)
    if isinstance(stage, CachedStage):
        if run.spec.variant and stage.chooses_held_out:
            return _perform_beside_production(run, spec, stage, context)
        return perform_cached(run, spec, stage, context)
    outcome = attempt(stage, context)
    return StageRecord(status="skipped" if outcome.idle else "cached" if outcome.reused else "ran", outcome=outcome)


def _context(run: Run, spec: StageSpec, stage: Stage[Any], earlier: dict[str, StageRecord]) -> StageContext[Any]:
    upstream = {name: record.outcome for name, record in earlier.items()}
    prepared = Prepared() if spec.begins_run else upstream[Prepared.stage].read(Prepared)
    work = run.folder / "work" / spec.name
    return StageContext(
        home=run.home_for(spec),
        run_id=run.spec.run_id,
        work=work,
        attempt=new_attempt(work),
        started=run.spec.started,
        forced=spec.name in run.spec.force,
        pinned=read_pin(run, spec.name, stage.pin_format),
        upstream=upstream,
        champion=prepared.champion,
        parent=prepared.parent,
        variant=run.spec.variant,
        suites=cache(lambda: pinned_suites(run)),
        data_report=lambda: load_etl().data_report(run.home, upstream),
        name_documents=name_documents,
    )


def _perform_beside_production(
    run: Run, spec: StageSpec, stage: CachedStage[Any], context: StageContext[Any]
) -> StageRecord:
    """Curate as production would, for the documents that every variant is scored on, and then as the variant asks."""
    assert context.variant
    pinned = read_pin(run, spec.name + PRODUCTION_PIN, stage.pin_format)
    as_production = replace(context, home=run.production, pinned=pinned, forced=False)
    if experiment := context.variant.experiment:
        theirs = Run.open(run.home, experiment.data_run).records()[spec.name].model_copy(update={"status": "cached"})
    else:
        theirs = perform_cached(run, spec, stage, as_production)
    if stage.identity(context) == stage.identity(as_production) and not context.forced:
        return theirs
    ours = perform_cached(run, spec, stage, replace(context, production=theirs.outcome))
    return ours.model_copy(update={"outcome": stage.with_held_out_of(ours.outcome, theirs.outcome)})
