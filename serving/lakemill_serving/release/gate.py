"""The promotion gate: is the challenger better than the model that it would replace, and nowhere much worse?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lakemill.indexed.doc_ids import doc_ids_of, from_hex
from lakemill.storage.home import Home
from lakemill.storage.suites import Suites, TaskSuite
from lakemill.storage.verdicts import Check, Judgement
from lakemill_serving.evaluation.contenders import BASE_NAME, Contender
from lakemill_serving.evaluation.held_out import NEW, OLD, HeldOut
from lakemill_serving.evaluation.measuring import Material, Measured, measure
from lakemill_serving.evaluation.scores import TaskFailed
from lakemill_serving.release import checks

_FAILURES_WORDED = 3
_WHY_EMPTY = {
    OLD: "no held-out document is in the dataset of {}",
    NEW: "no held-out document is new since {}",
}


@dataclass(frozen=True)
class Comparison:
    """A judgement, with all that it rests on."""

    judgement: Judgement
    material: Material
    challenger: Measured
    rival: Measured | None  # the champion, or else the base model
    base: Measured | None  # if it is a third model


def compare(
    home: Home,
    suites: Suites,
    held_out_files: Sequence[str],
    challenger: Contender,
    champion: Contender | None,
    base: Contender | None,
) -> Comparison:
    """Judge a challenger. With no champion it must beat the base model, and with neither it must not be broken."""
    rival = champion or base
    seen = doc_ids_of(home, rival.record.tokenized.shards) if rival and rival.record else None
    material = Material.of(home, HeldOut.sample(home, held_out_files, seen), suites)
    ours = measure(home, challenger, material)
    theirs = measure(home, rival, material) if rival else None
    # The champion has beaten the base model on held-out text. What it has forgotten would add up, week by week.
    is_third = base and base.key not in (challenger.key, rival and rival.key) and suites.identity()
    origin = measure(home, base, material.without_held_out()) if base and is_third else None

    if theirs:
        others = [each for each in (theirs, origin) if each]
        found = [*_held_out_checks(home, material.held_out, theirs, ours)]
        found += [check for other in others for check in _suite_checks(home, material, other, ours, len(others))]
        found = [_named_apart(check, theirs) for check in found]
    else:
        assert ours.held_out and challenger.record
        found = [checks.beats_guessing(ours.held_out, challenger.record.tokenized.vocab_size, home.config.gate)]
    unchecked = [*_unchecked_text(home, material, rival), *_unchecked_suites(home, material, [ours, theirs])]
    return Comparison(_judge(found, unchecked), material, ours, theirs, origin)


def _held_out_checks(home: Home, held_out: HeldOut, a: Measured, b: Measured) -> Iterator[Check]:
    if not (a.held_out and b.held_out):
        return
    gate, against = home.config.gate, a.contender.name
    yield checks.is_better(a.held_out.only(held_out.overall), b.held_out.only(held_out.overall), against, gate)
    groups = {f"source {name}": mask for name, mask in held_out.by_source.items()} | held_out.by_age
    for name, mask in groups.items():
        if mask.any():
            pair = a.held_out.only(mask), b.held_out.only(mask)
            yield checks.is_within(name, *pair, against, gate, "max_source_regression")


def _suite_checks(home: Home, material: Material, a: Measured, b: Measured, rivals: int) -> Iterator[Check]:
    if a.reference and b.reference:
        limit = "max_reference_regression"
        yield checks.is_within(checks.REFERENCE, a.reference, b.reference, a.contender.name, home.config.gate, limit)
    for suite in material.tasks:
        yield _task_check(home, suite, a, b, tests=rivals * len(material.tasks))


def _task_check(home: Home, suite: TaskSuite, a: Measured, b: Measured, tests: int) -> Check:
    name, before, after = f"task {suite.name}", a.tasks[suite.name], b.tasks[suite.name]
    if isinstance(before, TaskFailed) or isinstance(after, TaskFailed):
        cause = after if isinstance(after, TaskFailed) else before
        return checks.not_computed(name, suite.metric, a.contender.name, str(cause))
    return checks.keeps_task(name, suite.metric, before, after, a.contender.name, home.config.gate, tests)


def _named_apart(check: Check, rival: Measured) -> Check:
    """Give a check against the base model another name than its twin against the champion."""
    is_twin = check.against == BASE_NAME != rival.contender.name
    return check.model_copy(update={"name": f"{check.name} against {BASE_NAME}"}) if is_twin else check


def _unchecked_text(home: Home, material: Material, rival: Contender | None) -> Iterator[str]:
    held_out = material.held_out
    if not held_out.documents:
        yield f"{checks.HELD_OUT}: nothing is curated and held out yet"
        return
    for source in home.config.sources:
        if source.name not in held_out.by_source:
            yield f"source {source.name}: none of its documents is held out"
    if rival and rival.version and not rival.record:
        yield f"{OLD} and {NEW}: it is not known what {rival.name} was trained on"
    for age, mask in held_out.by_age.items():
        if rival and not mask.any():
            yield f"{age}: {_WHY_EMPTY[age].format(rival.name)}"


def _unchecked_suites(home: Home, material: Material, models: list[Measured | None]) -> Iterator[str]:
    if None in models:
        names = [checks.REFERENCE] * bool(material.reference) + [f"task {suite.name}" for suite in material.tasks]
        yield from (f"{name}: there is no other model to compare with" for name in names)
    elif home.config.model.from_ and not material.reference:
        yield f"{checks.REFERENCE}: evaluate.reference is not set, so what it forgot is unknown"
    elif material.reference:
        ids = from_hex(document.doc_id for document in material.reference)
        for model in (each.contender for each in models if each):
            if model.record and (count := np.isin(ids, doc_ids_of(home, model.record.tokenized.shards)).sum()):
                yield f"{checks.REFERENCE}, in part: {count:,} of its documents are in the dataset of {model.name}"


def _judge(found: list[Check], unchecked: list[str]) -> Judgement:
    failed = [check for check in found if not check.passed]
    sentences = [check.reason for check in failed[:_FAILURES_WORDED]]
    if len(failed) > _FAILURES_WORDED:
        sentences.append(f"{len(failed) - _FAILURES_WORDED} more check(s) failed.")
    if found[0].passed and found[0].name == checks.HELD_OUT:
        gain = found[0].reason
        sentences.append(f"On held-out text as a whole it is {gain[0].lower()}{gain[1:]}" if failed else gain)
    elif not failed:
        sentences.append("No check failed.")
    if unchecked:
        sentences.append(f"Unchecked: {', '.join(each.partition(':')[0] for each in unchecked)}.")
    unchecked = unchecked + [f"{check.name}: it could not be computed" for check in failed if check.b is None]
    return Judgement(passed=not failed, reason=" ".join(sentences), checks=found, unchecked=unchecked)
