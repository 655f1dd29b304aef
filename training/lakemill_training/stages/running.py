"""One attempt at training: plan the data, launch the ranks or resume them, and export the model."""

import json
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from statistics import harmonic_mean
from typing import Any

from lakemill.errors import Interrupted, LakemillError, UsageError
from lakemill.pipeline.stage import StageContext
from lakemill.progress import Report, progress
from lakemill.registry.training_run import Provenance, TrainingTracker
from lakemill.storage.artifacts import Checkpoint, Curated, FittedTokenizer, Tokenized, TrainingResult
from lakemill.storage.hashing import file_digest
from lakemill.storage.outcome import Outcome
from lakemill_training.checkpoint.manifest import DIVERGED
from lakemill_training.checkpoint.store import CheckpointStore, DamagedCheckpoint, SavedState
from lakemill_training.data.mixture import describe
from lakemill_training.data.planning import PLAN, make_plan
from lakemill_training.disk import writing_to
from lakemill_training.engine.checks import check_batch, check_model
from lakemill_training.engine.job import Job
from lakemill_training.engine.metrics import SKIPPED, SPIKE
from lakemill_training.launch.launchers import Launcher, launcher_for
from lakemill_training.models.architecture import Architecture, design
from lakemill_training.models.huggingface.export import export
from lakemill_training.models.huggingface.origin import Origin
from lakemill_training.models.huggingface.weights import PretrainedWeights
from lakemill_training.stages import going_on
from lakemill_training.stages.courses import CHECKPOINTS, SAMPLE_LOSSES, Course, EarlierRun
from lakemill_training.stages.pinned import Pinned
from lakemill_training.sync.plan import plan_sync

log = logging.getLogger(__name__)

_PERMIT = "permit.json"


def run(context: StageContext[Pinned], identity: dict[str, Any]) -> Outcome:
    config, home = context.config, context.home
    data, pinned = context.result(Tokenized), context.pinned
    origin = Origin(place=context.parent.export) if context.parent else pinned.origin
    branch = context.parent.branch if context.parent else None
    model = _architecture(context, origin, data)
    check_batch(config.train, config.parallel)
    check_model(model, config.train, config.parallel)
    launcher = launcher_for(context)
    with writing_to(context.work, "the data plan in"):
        plan, held_out_files = make_plan(context, data, pinned.indexed)
        describe(plan)
        store = CheckpointStore(context.work / CHECKPOINTS, plan.content_id)
        permit, token, resume = context.work / _PERMIT, uuid.uuid4().hex, None
        own = going_on.own_course(context, identity, plan)
        course = Course.read(context.work) or own
        if not launcher.reattach():  # running ranks keep their permit, and prune their checkpoints
            permit.write_json(token)  # the ranks of a stalled attempt may still be at work
            (store.root / DIVERGED).delete()
            if (resume := store.newest_verified()) is None:
                course = going_on.begin(context, own, store)
                resume = store.newest_verified()
        (context.work / PLAN).write_json(plan.model_dump(mode="json"))

    if resume:
        log.info("Resuming from the checkpoint of step %d.", resume)
    elif branch:
        _verify_branch(context, branch)
    elif origin:
        PretrainedWeights(origin.fetch(home.locate), model, "numpy")  # one download and one refusal, not one a rank
    job = Job(
        model=model,
        train=config.train.model_copy(
            update={"steps": plan.steps, "epochs": None, "warmup_steps": course.warmup_steps}
        ),
        parallel=config.parallel,
        data=plan,
        checkpoints=store.root.uri,
        permit=(permit.uri, token),
        sample_losses=(context.work / SAMPLE_LOSSES).uri,
        resume=resume,
        origin=origin,
        branch=branch,
        s3=config.s3,
        sync=plan_sync(config.sync, data.tokenizer),
    )
    try:
        _train(context, job, store, launcher)
    except Interrupted:
        raise
    except LakemillError as error:
        if (this := EarlierRun(context.work, course)).first_bad_step:
            course.write(context.work)  # a run that an earlier release began has none yet
            raise LakemillError(f"{error} {going_on.advice_after_divergence(this)}") from error
        raise
    return _result(context, job, store, course, held_out_files)


def _verify_branch(context: StageContext[Pinned], branch: Checkpoint) -> None:
    try:
        SavedState.open(context.home.locate(branch.uri), branch.step).verify()
    except DamagedCheckpoint as damage:
        raise UsageError(
            f"Cannot go on from before the parent's decay: {damage}. Restore it, or start a new run with "
            "--set retrain.from_before_decay=false, to continue from the parent's final weights."
        ) from None


def _result(
    context: StageContext[Pinned], job: Job, store: CheckpointStore, course: Course, held_out_files: list[str]
) -> Outcome:
    """Export the last checkpoint, and sum the run up."""
    home, data, plan, model, resume = context.home, context.result(Tokenized), job.data, job.model, job.resume
    final, folder, metrics = store.open(plan.steps), context.attempt / "model", context.attempt / "metrics.jsonl"
    tokenizer = home.locate(data.tokenizer.rpartition("/")[0]).fetch()
    with writing_to(folder, "the model"), folder.writing() as local:
        export(final, model, tokenizer, local)
        digests = {file.name: file_digest(file) for file in sorted(local.glob("[!.]*")) if file.is_file()}
        metrics.write_bytes(final.metrics())
    history = [json.loads(line) for line in final.metrics().splitlines()]
    skipped, checkpoints = [line["step"] for line in history if SKIPPED in line], store.published()
    trained = TrainingResult(
        steps=plan.steps,
        resumed_from=resume,
        tokens_per_second=harmonic_mean([line["tokens_per_second"] for line in history]),
        export=folder.uri,
        metrics=metrics.uri,
        loss=next(line["loss"] for line in reversed(history) if SKIPPED not in line),
        parameters=model.parameters,
        tokens=plan.steps * plan.global_batch * plan.seq_len,
        epochs=plan.epochs(),
        checkpoints=checkpoints,
        held_out_files=held_out_files,
        data_plan=(context.work / PLAN).uri,
        sample_losses=job.sample_losses,
        spikes={line["step"]: line[SPIKE] for line in history if SPIKE in line},
        digests=digests,
        before_decay=next((each for each in checkpoints if each.step == course.last_steady_step), None),
        parent_step=job.branch.step if job.branch else None,
        skipped_steps=skipped,
        start=course.start,
        warnings=[*course.warnings, *_skipped_in_words(skipped)],
        fixed_inputs=context.pinned.fixed_inputs(context.content_id(FittedTokenizer)),
    )
    summary = (
        f"{trained.parameters:,} parameters, {trained.steps:,} steps, loss {trained.loss:.3f}, "
        f"{trained.tokens_per_second:,.0f} tokens/s" + (f", resumed from step {resume}" if resume else "")
    )
    return Outcome.of(trained, summary=summary)


def _skipped_in_words(steps: list[int]) -> list[str]:
    if not steps:
        return []
    return [
        f"Training skipped {len(steps):,} bad step(s), first step {steps[0]}, and learned nothing from their "
        "batches. `lakemill trace model` lists them, and `lakemill trace step` their documents."
    ]


def _architecture(context: StageContext[Pinned], origin: Origin | None, data: Tokenized) -> Architecture:
    config, locate = context.config, context.home.locate
    if origin is None:
        return design(config.model, vocab=data.vocab_size, seq_len=config.train.seq_len, eod_id=data.eod_id)
    model = origin.architecture(locate)
    if context.parent:
        tokenizers = (locate(origin.place) / "tokenizer.json", locate(data.tokenizer))
        if tokenizers[0].read_json() != tokenizers[1].read_json():
            raise UsageError(
                f"Version {context.parent.version} has another tokenizer, so it cannot be continued on these shards. "
                "Set retrain.mode to scratch for one run."
            )
    if data.vocab_size > model.vocab:
        raise UsageError(
            f"The tokenizer has {data.vocab_size:,} ids, but {origin.place} has only {model.vocab:,} embeddings. "
            "Remove tokenizer.from, to use the model's own tokenizer."
        )
    changes = {"eos_id": data.eod_id} if model.eos_id is None else {}
    if not model.traits.learned_positions:  # a learned table cannot grow
        changes["positions"] = max(model.positions, config.train.seq_len)
    return model.model_copy(update=changes)


@dataclass(frozen=True)
class _Relay:
    """Passes rank 0's reports on to the log, the progress bar and MLflow."""

    tracker: TrainingTracker
    report: Report
    confirm_lease: Callable[[], None]

    def note(self, text: str) -> None:
        log.info("%s", text)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self.tracker.metrics(step, values)
        loss = "skipped" if SKIPPED in values else f"loss {values['loss']:.3f}"
        self.report(step, f"{loss}, {values['tokens_per_second']:,.0f} tokens/s")

    def checkpoint(self, step: int, uri: str) -> None:
        self.confirm_lease()  # if another attempt has taken over, these ranks must stop writing
        self.tracker.checkpoint(step, uri)


def _train(context: StageContext[Pinned], job: Job, store: CheckpointStore, launcher: Launcher) -> None:
    parent = context.parent.version if context.parent else None
    provenance = Provenance(context.work_id, context.run_id, parent, context.result(Curated), context.result(Tokenized))
    with TrainingTracker(context.home, provenance) as tracker, progress("Training", job.train.steps) as report:
        if job.resume:
            # A killed attempt may have saved steps that it had not yet logged.
            for line in store.open(job.resume).metrics().splitlines():
                values = json.loads(line)
                tracker.metrics(values.pop("step"), values)
            tracker.checkpoint(job.resume, store.folder(job.resume).uri)
            report(job.resume)
        if job.resume != job.train.steps:
            launcher.launch(job, _Relay(tracker, report, context.confirm_lease))
