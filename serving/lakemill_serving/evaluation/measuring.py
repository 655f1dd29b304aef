"""Scoring one model on everything: held-out text, reference text and tasks."""

import math
from dataclasses import dataclass, replace
from typing import Self

from lakemill.errors import LakemillError
from lakemill.storage.artifacts import GeneratedText
from lakemill.storage.home import Home
from lakemill.storage.suites import Suites, TaskSuite
from lakemill.storage.verdicts import ModelScores
from lakemill_serving.evaluation.contenders import Contender
from lakemill_serving.evaluation.held_out import Document, HeldOut, reference_sample
from lakemill_serving.evaluation.scorer import Scorer
from lakemill_serving.evaluation.scores import TaskFailed, TaskScores, TextScores


@dataclass(frozen=True)
class Material:
    """What models are scored on, and what they are asked to continue."""

    held_out: HeldOut
    reference: list[Document]
    tasks: list[TaskSuite]
    prompts: list[str]

    @classmethod
    def of(cls, home: Home, held_out: HeldOut, suites: Suites) -> Self:
        return cls(held_out, reference_sample(home, suites), suites.tasks, home.config.evaluate.prompts)

    def without_held_out(self) -> Self:
        return replace(self, held_out=replace(self.held_out, documents=[]))


@dataclass(frozen=True)
class Measured:
    contender: Contender
    held_out: TextScores | None
    reference: TextScores | None
    tasks: dict[str, TaskScores | TaskFailed]
    samples: list[GeneratedText]

    def summary(self, held_out: HeldOut) -> ModelScores:
        """Reduce the items' scores to figures, or raise if one is missing."""
        name, text = self.contender.name, self.held_out
        for scores, what in ((text, "held-out text"), (self.reference, "the reference text")):
            if scores and not math.isfinite(scores.bits_per_byte):
                raise LakemillError(f"On {what}, {name} gives no finite score: training diverged. Lower train.lr.")
        tasks = {}
        for task, result in self.tasks.items():
            if isinstance(result, TaskFailed):
                raise result
            tasks[task] = result.metrics
        return ModelScores(
            model=name,
            version=self.contender.version,
            bits_per_byte=text.only(held_out.overall).bits_per_byte if text else None,
            by_source={each: text.only(mask).bits_per_byte for each, mask in held_out.by_source.items() if text},
            reference=self.reference.bits_per_byte if self.reference else None,
            tasks=tasks,
        )


def measure(home: Home, contender: Contender, material: Material, *, afresh: bool = False) -> Measured:
    """Score a model. It is loaded only if the cache lacks something, and has left memory when this returns."""
    with Scorer(home, contender, afresh=afresh) as scorer:
        texts = [scorer.text(each) if each else None for each in (material.held_out.documents, material.reference)]
        tasks = {suite.name: _task(scorer, suite) for suite in material.tasks}
        can_write = all(math.isfinite(scores.bits_per_byte) for scores in texts if scores) and not any(
            isinstance(result, TaskFailed) for result in tasks.values()
        )
        return Measured(contender, texts[0], texts[1], tasks, scorer.samples(material.prompts if can_write else []))


def _task(scorer: Scorer, suite: TaskSuite) -> TaskScores | TaskFailed:
    try:
        return scorer.task(suite)
    except TaskFailed as failure:
        return TaskFailed(str(failure))  # without the traceback, which would keep the model in memory
