"""Starting a run from the checkpoint of an earlier one on the same data: to lengthen it, or after it diverged.

The checkpoint is copied with its metrics and sample losses. From then on the run is like any that resumes, and its
own data plan tells what every step read, the copied ones included.
"""

import logging
from typing import Any

from lakemill.config.training import Train
from lakemill.errors import UsageError
from lakemill.indexed.plan import DataPlan
from lakemill.lineage.losses import SampleLosses
from lakemill.pipeline.stage import StageContext
from lakemill_training.checkpoint.store import CheckpointStore
from lakemill_training.optim.schedule import last_steady_step, warmup_steps
from lakemill_training.stages.courses import SAMPLE_LOSSES, Course, EarlierRun

log = logging.getLogger(__name__)


def _keys(names: str) -> set[str]:
    return {f"train.{name}" for name in names.split()}


_LENGTH = _keys("steps epochs decay_share min_lr_ratio")  # under `wsd`, they change no step before the decay
_RATES = _keys("lr embedding_lr_ratio output_lr_ratio warmup_steps grad_clip skip_grad_ratio z_loss from_step")
_IN_WORDS = {
    "shards": "the documents",
    "indexed": "the indexed sources",
    "weights": "the sources or their weights",
    "tokenizer": "the tokenizer",
    "parent": "the version that it continues from",
    "parent_step": "the version that it continues from",
    "replay": "retrain.replay",
    "validation_fraction": "curate.validation_fraction",
}

Start = tuple[EarlierRun, int]  # and the step of its checkpoint


def own_course(context: StageContext, identity: dict[str, Any], plan: DataPlan) -> Course:
    """The course of a run that takes nothing from another. A branch goes on at full rate, with no warm-up."""
    train = context.config.train.model_copy(update={"steps": plan.steps})
    parent, start = context.parent, None
    if parent and parent.branch:
        train = train.model_copy(update={"warmup_steps": 0})
        start = f"It went on from step {parent.branch.step:,} of version {parent.version}, before its decay."
    return Course(
        start=start,
        identity=identity,
        data_id=plan.content_id,
        started=context.started,
        steps=plan.steps,
        warmup_steps=warmup_steps(train),
        last_steady_step=last_steady_step(train),
        phase_starts=[phase.first_step for phase in plan.later_phases],
    )


def begin(context: StageContext, course: Course, store: CheckpointStore) -> Course:
    """Give a run that has no checkpoint yet an earlier run's, if one fits. Returns its course, which is stored."""
    train = context.config.train
    earlier = EarlierRun.newest_first(context.home, besides=context.work)
    alike = [run for run in earlier if run.course.data_id == course.data_id]
    related = [run for run in alike if course.differences(run.course) <= _LENGTH | _RATES]
    start = None
    if train.from_step:
        start = _as_asked(train.from_step, course, related)
    elif not context.forced:
        start = _lengthened(course, related) or _after_divergence(train, course, related)
    if start:
        course = _course_from(start, course, train)
        log.info("%s", course.start)
    elif earlier and not context.forced and (why := _why_afresh(train, course, earlier[0])):
        course = course.model_copy(update={"warnings": [why]})
        log.warning("%s", why)
    course.write(context.work)
    if start:
        run, step = start
        SampleLosses(run.work / SAMPLE_LOSSES).copy_to(context.work / SAMPLE_LOSSES, until=step)
        store.adopt(run.store, step)
    return course


def _as_asked(step: int, course: Course, related: list[EarlierRun]) -> Start:
    if step >= course.steps:
        raise UsageError(f"train.from_step is {step:,}, but the run ends at step {course.steps:,}. Raise train.steps.")
    held = [(run, each.step) for run in related for each in run.store.published()]
    held = [(run, its) for run, its in held if its <= course.last_shared_step(run.course)]
    if start := next((each for each in held if each[1] == step), None):
        return start
    steps = sorted({its for _, its in held})
    raise UsageError(
        f"train.from_step is {step:,}, but no run with the same data, model and optimizer has that checkpoint. "
        + (f"Use one of: {', '.join(map(str, steps))}." if steps else "Remove it, to start from step 0.")
    )


def _lengthened(course: Course, related: list[EarlierRun]) -> Start | None:
    """Find the furthest checkpoint that lies before both its own run's decay and this one's."""
    same = [run for run in related if course.differences(run.course) <= _LENGTH | {"train.from_step"}]

    def furthest(run: EarlierRun) -> float:
        return min(run.course.last_steady_step, course.last_steady_step, course.last_shared_step(run.course))

    for run in sorted(same, key=lambda run: -furthest(run)):
        if step := run.sound_step(furthest(run)):
            return run, step
    return None


def _after_divergence(train: Train, course: Course, related: list[EarlierRun]) -> Start | None:
    """Go on from the last related run, if it diverged at a higher rate."""
    if related and _diverged_at_higher_rate(train, related[0]):
        step = related[0].sound_step(
            min(course.last_steady_step or course.steps - 1, course.last_shared_step(related[0].course))
        )
        return (related[0], step) if step else None
    return None


def _diverged_at_higher_rate(train: Train, run: EarlierRun) -> bool:
    return bool(run.first_bad_step) and train.lr < run.course.identity["train"]["lr"]


def _course_from(start: Start, course: Course, train: Train) -> Course:
    run, step = start
    theirs, lr = run.course, run.course.identity["train"]["lr"]
    words = f"It went on from step {step:,} of an earlier run of {theirs.steps:,} steps"
    words += f" at train.lr {lr:g}" if lr != train.lr else ""
    words += ", which diverged." if run.first_bad_step else "."
    # The default warm-up grows with the steps, and must not begin again in the middle of a run.
    warmup = theirs.warmup_steps if train.warmup_steps is None else course.warmup_steps
    return course.model_copy(update={"start": f"{words} (--force train starts afresh.)", "warmup_steps": warmup})


def _why_afresh(train: Train, course: Course, last: EarlierRun) -> str | None:
    """Explain a start from step 0 to a user who may have meant to go on from the last run."""
    before = last.course.identity["train"]
    longer = train.epochs > before.get("epochs", train.epochs) if train.epochs else train.steps > last.course.steps
    changed = course.differences(last.course) - _LENGTH
    if _diverged_at_higher_rate(train, last):
        run, changed, lack = "the run that diverged", changed - _RATES, "it has no checkpoint from before the trouble"
    elif train.decay == "wsd" and longer and not ("parent" in changed and "parent" in course.identity):
        run, lack = f"the run of {last.course.steps:,} steps", "it has no checkpoint left from before its decay"
        lack += " and its second phase" * bool(last.course.phase_starts)
    else:
        return None
    names = sorted({_IN_WORDS.get(key, key) for key in changed})
    reason = f"what changed since is {', '.join(names)}" if names else lack
    return f"Training starts from step 0, and does not go on from {run}: {reason}."


def advice_after_divergence(run: EarlierRun) -> str:
    if step := run.sound_step(run.course.last_steady_step or run.course.steps - 1):
        return f"Lower train.lr and run again: training then goes on from the checkpoint of step {step:,}."
    return "Lower train.lr, or lengthen train.warmup_steps. No checkpoint is from before the trouble."
