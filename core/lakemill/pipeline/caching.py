"""Performing a cached stage: finding its result, or making and publishing it."""

import logging
import uuid
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from lakemill.errors import LakemillError
from lakemill.pipeline.cache import CacheEntry
from lakemill.pipeline.graph import StageSpec
from lakemill.pipeline.runs import Run, StageRecord, stage_purpose
from lakemill.pipeline.stage import CachedStage, Stage, StageContext
from lakemill.pipeline.turns import work_lease
from lakemill.storage import Location, fencing
from lakemill.storage.outcome import Outcome
from lakemill.storage.variants import is_variants_work, mark_work

log = logging.getLogger(__name__)


def perform_cached(run: Run, spec: StageSpec, stage: CachedStage[Any], context: StageContext[Any]) -> StageRecord:
    entries = _entries(run, spec, stage, context)
    entry, may_wait = entries[-1], not context.forced and context.variant is None

    # That a variant has done the work is no reason for production to go on with it.
    if may_wait and is_variants_work(entry.work) and (reason := stage.reason_to_skip(context)):
        return halted(stage, context, reason, summary=reason)
    for each in entries:
        if found := _reused(stage, context, each):
            return found
    if may_wait and (reason := stage.reason_to_skip(context)):
        return halted(stage, context, reason, summary=reason)

    changed = entry.changed_inputs()
    more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
    log.info("%-13s  started%s", spec.name, f"; changed: {', '.join(changed[:5])}{more}" if changed else "")
    run.save(spec.name, StageRecord.running(entry.work.uri))
    before, purpose = entry.find(), stage_purpose(spec.name, run.spec.run_id)
    with work_lease(run.home, spec, entry.work_id, purpose) if stage.resumes else nullcontext():
        if entry.find() != before and (found := _reused(stage, context, entry)):  # by the run that it waited for
            return found
        if context.variant is None or not entry.work.children():
            mark_work(entry.work, of_variant=context.variant is not None)
        outcome = attempt(stage, _within(entry, context))
        outcome = outcome.model_copy(update={"content_id": outcome.content_id or entry.work_id})
        context.confirm_lease()
        entry.publish(run.spec.run_id, outcome)
    if context.variant is None:
        entry.mark_latest()
    return StageRecord(status="skipped" if outcome.idle else "ran", outcome=outcome, work=entry.work.uri)


def _entries(run: Run, spec: StageSpec, stage: CachedStage[Any], context: StageContext[Any]) -> list[CacheEntry]:
    """List the places where the result may be found. A new one goes into the last."""
    folder, identity = run.home.stages / spec.name, stage.identity(context)
    forced_by = run.spec.run_id if context.forced else None
    identities = [identity]
    if context.variant and forced_by:
        identities = [identity | {"variant": forced_by}]
    elif context.variant and (apart := stage.identity_apart(context)):
        identities.append(identity | {"variant": apart})
    return [CacheEntry(folder, stage.version, each, forced_by) for each in identities]


def _within(entry: CacheEntry, context: StageContext[Any]) -> StageContext[Any]:
    return replace(context, work=entry.work, work_id=entry.work_id, attempt=new_attempt(entry.work))


def _reused(stage: CachedStage[Any], context: StageContext[Any], entry: CacheEntry) -> StageRecord | None:
    manifest = entry.find()
    if not (manifest and stage.reuse(_within(entry, context), manifest.outcome)):
        return None
    if context.variant is None:
        entry.mark_latest()
        mark_work(context.home.locate(manifest.work), of_variant=False)
    return StageRecord(status="cached", outcome=manifest.outcome, work=manifest.work)


def attempt(stage: Stage[Any], context: StageContext[Any]) -> Outcome:
    """Run the stage, and leave no half-written attempt behind if it fails."""
    try:
        return stage.run(context)
    except BaseException:
        with suppress(OSError, LakemillError), fencing.unfenced():
            context.attempt.delete()
        raise


def new_attempt(work: Location) -> Location:
    return work / f"attempt-{uuid.uuid4().hex[:12]}"


def halted(stage: Stage[Any], context: StageContext[Any], reason: str, summary: str = "") -> StageRecord:
    """Make the record of a skipped stage, which also skips every stage that waits for it."""
    outputs = {"reason": reason} | stage.outputs_when_skipped(context)
    return StageRecord(status="skipped", outcome=Outcome(outputs=outputs, idle=True, summary=summary), halts=True)
