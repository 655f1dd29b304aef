"""What a suite gives: a score for each item, so that two models' scores pair up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lakemill.errors import LakemillError
from lakemill.storage.artifacts import Record

PASSAGE_CHARACTERS = 512


def passages(text: str) -> list[str]:
    """Cut a text by characters, and not by tokens, so that every model is scored on the same pieces."""
    return [text[start : start + PASSAGE_CHARACTERS] for start in range(0, len(text), PASSAGE_CHARACTERS)]


class DocumentScore(Record):
    """A model's bits and tokens for each passage of one document."""

    bits: list[float]
    tokens: list[int]


@dataclass(frozen=True)
class TextScores:
    """A model's bits for each passage of some documents. Fewer is better."""

    bits: np.ndarray
    bytes: np.ndarray
    tokens: np.ndarray
    document: np.ndarray  # the index of the passage's document

    @classmethod
    def of(cls, texts: Sequence[str], scores: Sequence[DocumentScore]) -> Self:
        return cls(
            bits=np.array([bits for score in scores for bits in score.bits]),
            bytes=np.array([len(passage.encode()) for text in texts for passage in passages(text)]),
            tokens=np.array([tokens for score in scores for tokens in score.tokens]),
            document=np.repeat(np.arange(len(scores)), [len(score.bits) for score in scores]),
        )

    def only(self, documents: np.ndarray) -> Self:
        """Keep the passages of the documents that a mask selects."""
        chosen = documents[self.document]
        return type(self)(self.bits[chosen], self.bytes[chosen], self.tokens[chosen], self.document[chosen])

    @property
    def bits_per_byte(self) -> float:
        return float(self.bits.sum() / self.bytes.sum())

    @property
    def loss(self) -> float:
        """Nats a token."""
        return float(self.bits.sum() * math.log(2) / self.tokens.sum())


class TaskScores(Record):
    """A model's results on a task. Each list has an entry for each question that was asked."""

    metrics: dict[str, float]
    higher_is_better: bool  # of the metric that the gate checks
    values: list[float]  # of that metric
    likelihoods: list[float | None]  # the probability that the model gave the right answer, where the task tells it
    answers: list[str | None]  # what it chose or wrote


class TaskFailed(LakemillError):
    """A model could not be scored on a task."""
