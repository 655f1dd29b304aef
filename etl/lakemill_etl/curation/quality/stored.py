"""A taught filter as it is kept in `home`: one Parquet file of weights, with the rest as JSON in its footer.

It stays as it is while the lake grows. So does the score that `keep_share` came to, in a small file beside it.
"""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lakemill.storage import Location
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home
from lakemill.storage.records import DamagedFile

FEATURES = 1 << 20
_POOR, _POOR_AGAINST_LAKE = 0.8, 0.6  # accuracies; a lake that is half good allows 75% at most
_FOOTER = b"lakemill.quality"


class Lesson(Record):
    """What a filter was taught with, and how well it learned."""

    good: int
    bad: int  # without bad examples, the documents of the lake that stood in for them
    against_lake: bool
    accuracy: float  # on examples that it had not seen, with both kinds counting alike


class _Footer(Record):
    bias: float
    lesson: Lesson
    doc_ids: list[str]


@dataclass(frozen=True)
class TaughtFilter:
    weights: np.ndarray  # [FEATURES] of float32: the log odds of being good are their mean plus the bias
    bias: float
    lesson: Lesson
    doc_ids: list[str]  # of every text that taught it, so that an erasure can tell

    @classmethod
    def read(cls, file: Location) -> Self:
        """Raises FileNotFoundError, or DamagedFile."""
        data, weights = pa.BufferReader(file.read_bytes()), np.zeros(FEATURES, np.float32)
        try:
            rows = pq.ParquetFile(data, pre_buffer=False, page_checksum_verification=True).read(use_threads=False)
            weights[rows["feature"].to_numpy()] = rows["weight"].to_numpy()
            footer = _Footer.model_validate_json(rows.schema.metadata[_FOOTER])
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError):
            raise DamagedFile.at(file) from None
        return cls(weights, footer.bias, footer.lesson, footer.doc_ids)

    def write(self, file: Location) -> None:
        used, sink = np.flatnonzero(self.weights).astype(np.int32), pa.BufferOutputStream()
        footer = _Footer(bias=self.bias, lesson=self.lesson, doc_ids=self.doc_ids).model_dump_json()
        rows = pa.table({"feature": used, "weight": self.weights[used]}, metadata={_FOOTER: footer})
        pq.write_table(rows, sink, use_dictionary=False, write_page_checksum=True)
        file.write_bytes(sink.getvalue().to_pybytes())

    @property
    def content_id(self) -> str:
        return hashlib.sha256(self.weights.tobytes() + np.float64(self.bias).tobytes()).hexdigest()[:32]


class Threshold(Record):
    """The lowest score that `keep_share` kept when it was first applied."""

    min_score: float


class AppliedQuality(Record):
    """One quality filter as a curation used it."""

    key: str  # its section of the config
    sources: list[str]
    min_score: float
    keep_share: float | None
    model: str | None = None  # a Hugging Face classifier, or else how the filter was taught:
    good: int | None = None
    bad: int | None = None
    against_lake: bool = False
    accuracy: float | None = None

    def warnings(self) -> list[str]:
        if self.accuracy is None or self.accuracy >= (_POOR_AGAINST_LAKE if self.against_lake else _POOR):
            return []
        other = "a sample of the lake" if self.against_lake else "the bad ones"
        remedy = "Give bad examples too" if self.against_lake else "Check their labels, or add more"
        return [
            f"{self.key} tells its good examples from {other} with a poor accuracy of {self.accuracy:.0%}, where "
            f"guessing gives 50%, so it may drop good documents. {remedy}."
        ]


def filter_file(home: Home, name: str) -> Location:
    return home.quality / f"{name}.parquet"


def threshold_file(home: Home, name: str) -> Location:
    return home.quality / f"{name}.json"


def stored_files(home: Home) -> Iterator[Location]:
    return (file for file in home.quality.children() if file.name.endswith((".parquet", ".json")))


def forget(home: Home, doc_ids: Collection[str]) -> None:
    """Delete the filters that learned from any of these documents, and those that cannot say."""
    erased = set(doc_ids)
    for file in (file for file in home.quality.children() if not file.name.endswith(".json")):
        with suppress(DamagedFile, FileNotFoundError):
            if erased.isdisjoint(TaughtFilter.read(file).doc_ids):
                continue
        file.delete()
