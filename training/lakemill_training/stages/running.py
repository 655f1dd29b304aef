"""One attempt at training: plan the data, launch the ranks or resume them, and export the model."""

import json
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from statistics import harmonic_mean

from lakemill.errors import UsageError
from lakemill.pipeline.stage import StageContext
from lakemill.progress import Report, progress
from lakemill.registry.training_run import Provenance, TrainingTracker
from lakemill.storage.artifacts import Curated, FittedTokenizer, Tokenized, TrainingResult
from lakemill.storage.hashing import file_digest
from lakemill.storage.outcome import Outcome
from lakemill_training.checkpoint.store import CheckpointStore
from lakemill_training.data.mixture import describe
from lakemill_training.data.planning import make_plan
from lakemill_training.disk import writing_to
from lakemill_training.engine.checks import check_batch, check_model
from lakemill_training.engine.job import Job
from lakemill_training.engine.sample_losses import SPIKE
from lakemill_training.launch.launchers import Launcher, launcher_for
from lakemill_training.models.architecture import Architecture, design
from lakemill_training.models.huggingface.export import export
from lakemill_training.models.huggingface.origin import Origin
from lakemill_training.models.huggingface.weights import PretrainedWeights
from lakemill_training.stages.pinned import Pinned
from lakemill_training.sync.plan import plan_sync

log = logging.getLogger(__name__)

PLAN = "data_plan.json"  # in `context.work`
_PERMIT = "permit.json"


def run(context: StageContext[Pinned]) -> Outcome:
    config, home = context.config, context.home
    data, pinned = context.result(Tokenized), context.pinned
    origin = Origin(place=context.parent.export) if context.parent else pinned.origin
    model = _architecture(context, origin, data)
    check_batch(config.train, config.parallel)
    check_model(model, config.train, config.parallel)
    launcher = launcher_for(context)
    with writing_to(context.work, "the data plan in"):
        plan, held_out_files = make_plan(context, data, pinned.indexed)
        describe(plan)
        store = CheckpointStore(context.work / "checkpoints", plan.content_id)
        permit, token, resume = context.work / _PERMIT, uuid.uuid4().hex, None
        if not launcher.reattach():  # running ranks keep their permit, and prune their checkpoints
            permit.write_json(token)  # the ranks of a stalled attempt may still be at work
            resume = store.newest_verified()
        (context.work / PLAN).write_json(plan.model_dump(mode="json"))

    if resume:
        log.info("Resuming from the checkpoint of step %d.", resume)
    elif origin:
        PretrainedWeights(origin.fetch(home.locate), model, "numpy")  # one download and one refusal, not one a rank
    job = Job(
        model=model,
        train=config.train,
        parallel=config.parallel,
        data=plan,
        checkpoints=store.root.uri,
        permit=(permit.uri, token),
        sample_losses=(context.work / "sample_losses").uri,
        resume=resume,
        origin=origin,
        s3=config.s3,
        sync=plan_sync(config.sync, data.tokenizer),
    )
    _train(context, job, store, launcher)

    final, folder, metrics = store.open(plan.steps), context.attempt / "model", context.attempt / "metrics.jsonl"
    tokenizer = home.locate(data.tokenizer.rpartition("/")[0]).fetch()
    with writing_to(folder, "the model"), folder.writing() as local:
        export(final, model, tokenizer, local)
        digests = {file.name: file_digest(file) for file in sorted(local.glob("[!.]*")) if file.is_file()}
        metrics.write_bytes(final.metrics())
    history = [json.loads(line) for line in final.metrics().splitlines()]
    trained = TrainingResult(
        steps=plan.steps,
        resumed_from=resume,
        tokens_per_second=harmonic_mean([line["tokens_per_second"] for line in history]),
        export=folder.uri,
        metrics=metrics.uri,
        loss=history[-1]["loss"],
        parameters=model.parameters,
        tokens=plan.steps * plan.global_batch * plan.seq_len,
        epochs=plan.epochs(),
        checkpoints=store.published(),
        held_out_files=held_out_files,
        data_plan=(context.work / PLAN).uri,
        sample_losses=job.sample_losses,
        spikes={line["step"]: line[SPIKE] for line in history if SPIKE in line},
        digests=digests,
        fixed_inputs=pinned.fixed_inputs(context.content_id(FittedTokenizer)),
    )
    summary = (
        f"{trained.parameters:,} parameters, {trained.steps:,} steps, loss {trained.loss:.3f}, "
        f"{trained.tokens_per_second:,.0f} tokens/s" + (f", resumed from step {resume}" if resume else "")
    )
    return Outcome.of(trained, summary=summary)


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
    if model.family == "llama":  # a learned table cannot grow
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
        self.report(step, f"loss {values['loss']:.3f}, {values['tokens_per_second']:,.0f} tokens/s")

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
