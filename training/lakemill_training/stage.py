"""The `train` stage. This process plans, launches and exports; only the ranks import torch."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from statistics import harmonic_mean
from typing import Any

from lakemill.artifacts import Record, Tokenized, Trained
from lakemill.config import Config
from lakemill.errors import UsageError
from lakemill.hashing import digest, file_digest
from lakemill.home import Home
from lakemill.progress import Report, progress
from lakemill.stage import Outcome, StageContext
from lakemill_training.architecture import Architecture, design
from lakemill_training.checkpoint.store import CheckpointStore
from lakemill_training.data.content import remembered
from lakemill_training.data.external import pin_shard
from lakemill_training.data.mixture import describe
from lakemill_training.data.planning import make_plan
from lakemill_training.disk import writing_to
from lakemill_training.huggingface.export import export
from lakemill_training.huggingface.origin import Origin
from lakemill_training.huggingface.weights import PretrainedWeights, weight_files
from lakemill_training.job import Job
from lakemill_training.launch.launchers import Launcher, check_launcher, launcher_for
from lakemill_training.layout import check_batch, check_model
from lakemill_training.planner.warning import warn_if_too_large
from lakemill_training.sample_losses import SPIKE
from lakemill_training.sync.plan import plan_sync

log = logging.getLogger(__name__)

VERSION = 1
PLAN = "data_plan.json"  # in `context.work`


class Pinned(Record):
    origin: Origin | None
    origin_id: str | None  # the Hub commit, or the folder's content id
    indexed: dict[str, str]  # each indexed source's content id


def check(config: Config) -> None:
    """The checks that need neither storage nor the network."""
    check_launcher(config)
    check_batch(config.train, config.parallel)
    if not config.model.from_:
        check_model(_designed(config), config.train, config.parallel)
    for source in config.sources:
        if source.indexed and not (config.tokenizer.from_ or config.model.from_):
            raise UsageError(
                f'Source "{source.name}" is already tokenized, so a tokenizer cannot be fitted for it. '
                "Set tokenizer.from, or model.from, to the one that made its files."
            )


def _designed(config: Config) -> Architecture:
    """The model as far as it is known before there is a tokenizer."""
    return design(config.model, vocab=config.tokenizer.vocab_size, seq_len=config.train.seq_len, eod_id=0)


def pin(home: Home) -> dict[str, Any]:
    config = home.config
    check(config)
    origin = origin_id = None
    if config.model.from_:
        origin = Origin.resolve(config.model.from_)
        model = origin.architecture(home.locate)
        check_model(model, config.train, config.parallel)
        origin_id = origin.revision or remembered(
            home, [home.locate(origin.place)], lambda: _folder_id(home, origin, model)
        )
    else:
        model = _designed(config)
    warn_if_too_large(config, model)
    indexed = {each.name: pin_shard(home, each.name, each.indexed) for each in config.sources if each.indexed}
    return Pinned(origin=origin, origin_id=origin_id, indexed=indexed).model_dump(mode="json")


def _folder_id(home: Home, origin: Origin, model: Architecture) -> str:
    folder = origin.fetch(home.locate)
    PretrainedWeights(folder, model, "numpy")
    files = ["config.json", *weight_files(folder)]
    return digest([file_digest(folder / name) for name in files])


def fixed_inputs(context: StageContext) -> dict[str, Any]:
    """The inputs that can change while the config and the curated documents stay the same."""
    pinned = Pinned.model_validate(context.pinned)
    return {name: value for name, value in (("model.from", pinned.origin_id), ("indexed", pinned.indexed)) if value}


def identity(context: StageContext) -> dict[str, Any]:
    config = context.config
    shards = context.upstream["tokenize"].read(Tokenized).shards
    parts = fixed_inputs(context) | {
        "train": config.train.recipe(),
        "model": config.model.plain(exclude={"from_"}),
        "weights": {source.name: source.weight for source in config.sources},
        "shards": digest(sorted([shard.source, shard.split, shard.content_id] for shard in shards)),
        "tokenizer": context.upstream["fit_tokenizer"].content_id,
    }
    if "indexed" in parts:
        parts["validation_fraction"] = config.curate.validation_fraction
    if context.parent:
        parts |= {"parent": context.parent.model_id, "replay": config.retrain.replay}
    return parts


def reuse(context: StageContext, outcome: Outcome) -> bool:
    trained = outcome.read(Trained)
    folder = context.home.locate(trained.export)
    names = {child.name for child in folder.children()}
    whole = {"config.json", "tokenizer.json"} <= names and any(name.endswith(".safetensors") for name in names)
    return whole and all(context.home.locate(uri).exists() for uri in (trained.metrics, *trained.held_out_files))


def run(context: StageContext) -> Outcome:
    config, home = context.config, context.home
    data, pinned = context.upstream["tokenize"].read(Tokenized), Pinned.model_validate(context.pinned)
    origin = Origin(place=context.parent.export) if context.parent else pinned.origin
    model = _architecture(context, origin, data)
    check_batch(config.train, config.parallel)
    check_model(model, config.train, config.parallel)
    launcher = launcher_for(context)
    with writing_to(context.work, "the data plan in"):
        plan, held_out_files = make_plan(context, data, pinned.indexed)
        describe(plan)
        store = CheckpointStore(context.work / "checkpoints", plan.content_id)
        resume = None if launcher.reattach() else store.newest_verified()  # running ranks prune their checkpoints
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
        metrics.write_bytes(final.metrics())
    history = [json.loads(line) for line in final.metrics().splitlines()]
    trained = Trained(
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
    )
    summary = (
        f"{trained.parameters:,} parameters, {trained.steps:,} steps, loss {trained.loss:.3f}, "
        f"{trained.tokens_per_second:,.0f} tokens/s" + (f", resumed from step {resume}" if resume else "")
    )
    internal = ("checkpoints", "held_out_files", "data_plan", "sample_losses", "spikes")
    return Outcome.of(trained, internal=internal, summary=summary)


def _architecture(context: StageContext, origin: Origin | None, data: Tokenized) -> Architecture:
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

    tracker: Any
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


def _train(context: StageContext, job: Job, store: CheckpointStore, launcher: Launcher) -> None:
    from lakemill.tracking.training_run import TrainingTracker

    with TrainingTracker(context) as tracker, progress("Training", job.train.steps) as report:
        if job.resume:
            # A killed attempt may have saved steps that it had not yet logged.
            for line in store.open(job.resume).metrics().splitlines():
                values = json.loads(line)
                tracker.metrics(values.pop("step"), values)
            tracker.checkpoint(job.resume, store.folder(job.resume).uri)
            report(job.resume)
        if job.resume != job.train.steps:
            launcher.launch(job, _Relay(tracker, report, context.confirm_lease))
