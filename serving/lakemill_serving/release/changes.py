"""Finding the passages and questions on which two models differ most."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from lakemill.storage.suites import TaskSuite
from lakemill_serving.evaluation.held_out import Document
from lakemill_serving.evaluation.scores import TaskScores, TextScores, passages

_SHOWN = 4  # of each direction

T = TypeVar("T")


@dataclass(frozen=True)
class Changes(Generic[T]):
    title: str
    worse: list[T]
    better: list[T]
    note: str = ""


@dataclass(frozen=True)
class PassageChange:
    source: str
    doc_id: str
    text: str
    a: float  # bits per byte
    b: float


@dataclass(frozen=True)
class Response:
    value: float
    likelihood: float | None
    answer: str | None


@dataclass(frozen=True)
class QuestionChange:
    number: int
    prompt: str
    answers: list[str]
    a: Response
    b: Response


def in_text(title: str, documents: list[Document], a: TextScores, b: TextScores) -> Changes[PassageChange]:
    """Rank passages by the bits that B gained or lost, so that a few odd characters do not come first."""
    saved = a.bits - b.bits

    def change(index: int) -> PassageChange:
        owner, size = a.document[index], a.bytes[index]
        document, first = documents[owner], np.searchsorted(a.document, owner)
        text = passages(document.text)[index - first]
        return PassageChange(document.source, document.doc_id, text, a.bits[index] / size, b.bits[index] / size)

    order = np.argsort(saved)
    worse = [change(index) for index in order[:_SHOWN] if saved[index] < 0]
    better = [change(index) for index in order[::-1][:_SHOWN] if saved[index] > 0]
    return Changes(title, worse, better, f"{np.count_nonzero(saved > 0):,} of {len(saved):,} passages got better.")


def in_task(suite: TaskSuite, a: TaskScores, b: TaskScores) -> Changes[QuestionChange]:
    """Rank questions by the change in their score, and then in the probability of the right answer."""
    sign = 1 if b.higher_is_better else -1
    responses = (map(Response, each.values, each.likelihoods, each.answers) for each in (a, b))
    changes = [
        QuestionChange(number, question.prompt, question.answers, before, after)
        for number, (question, before, after) in enumerate(zip(suite.questions, *responses, strict=False), 1)
    ]

    def gain(change: QuestionChange) -> tuple[float, float]:
        return sign * (change.b.value - change.a.value), (change.b.likelihood or 0) - (change.a.likelihood or 0)

    changes.sort(key=gain)
    worse = [change for change in changes[:_SHOWN] if gain(change) < (0, 0)]
    better = [change for change in changes[::-1][:_SHOWN] if gain(change) > (0, 0)]
    lost, won = (sum(side * gain(change)[0] > 0 for change in changes) for side in (-1, 1))
    return Changes(
        f"Task {suite.name}", worse, better, f"Of {len(changes):,} questions, {won:,} won and {lost:,} lost."
    )
