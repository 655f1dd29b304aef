"""Choosing the text that models are scored on: samples of the held-out documents, and of the reference text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow.parquet as pq

from lakemill.chat.transcript import ASSISTANT, messages_in
from lakemill.indexed.doc_ids import from_hex
from lakemill.storage.home import Home
from lakemill.storage.suites import Suites

OLD, NEW = "old data", "new data"
_ALL = ""  # a source's documents, whatever their age


@dataclass(frozen=True, order=True)
class Document:
    doc_id: str
    source: str  # for reference text, its file
    text: str  # what is scored. Of a conversation, that is its answers
    transcript: str = ""  # a conversation, whole

    @classmethod
    def of_row(cls, row: Mapping[str, Any], *, is_chat: bool) -> Self:
        if not (is_chat and (messages := messages_in(row["text"]))):
            return cls(**row)
        answers = "".join(content for role, content in messages if role == ASSISTANT)
        return cls(row["doc_id"], row["source"], answers, row["text"])

    @property
    def read(self) -> str:
        """All that a model reads."""
        return self.transcript or self.text


@dataclass(frozen=True)
class HeldOut:
    """The held-out documents to score, with masks that select among them."""

    documents: list[Document]
    overall: np.ndarray  # the sample of each source, whatever its documents' age
    by_source: dict[str, np.ndarray]
    by_age: dict[str, np.ndarray]  # OLD and NEW, if it is known what a model has seen

    @classmethod
    def sample(cls, home: Home, files: Sequence[str], seen: np.ndarray | None = None) -> Self:
        """Sample each source up to the configured size. Given the ids of `seen` documents, sample old and new apart.

        A sample is the lowest ids, which are stable hashes. Were it one sample, a week's few documents could miss it.
        """
        budget = _budget(home)
        # Documents of `indexed` sources have no sidecar to tell their age by.
        ageless = {source.name for source in home.config.sources if source.indexed}
        groups: dict[tuple[str, str], list[Document]] = defaultdict(list)
        for batch in _batches(home, files):
            is_old = np.isin(from_hex(each.doc_id for each in batch), seen) if seen is not None else None
            for index, document in enumerate(batch):
                groups[document.source, _ALL].append(document)
                if is_old is not None and document.source not in ageless:
                    groups[document.source, OLD if is_old[index] else NEW].append(document)
            groups.update({key: _first(documents, budget) for key, documents in groups.items()})

        chosen = sorted({each for documents in groups.values() for each in documents}, key=lambda d: (d.source, d))

        def mask(source: str | None, age: str) -> np.ndarray:
            keys = (key for key in groups if source in (None, key[0]) and key[1] == age)
            members = {each for key in keys for each in groups[key]}
            return np.array([each in members for each in chosen], bool)

        by_source = {source: mask(source, _ALL) for source in sorted({each.source for each in chosen})}
        by_age = {age: mask(None, age) for age in (OLD, NEW) if seen is not None}
        return cls([_cut(each, budget) for each in chosen], mask(None, _ALL), by_source, by_age)


def reference_sample(home: Home, suites: Suites) -> list[Document]:
    """Sample each entry of `evaluate.reference` as a source is sampled."""
    budget, by_entry = _budget(home), defaultdict(list)
    for each in suites.reference:
        by_entry[each.entry].append(Document(each.doc_id, each.origin, each.text))
    return [_cut(each, budget) for documents in by_entry.values() for each in _first(documents, budget)]


def _budget(home: Home) -> int:
    return max(int(home.config.evaluate.max_megabytes_per_source * 1e6), 1)


def _batches(home: Home, files: Sequence[str]) -> Iterator[list[Document]]:
    chat = home.config.chat_sources
    for uri in files:
        with home.locate(uri).open() as file:
            # Arrow's threads stay out of it: one that still holds Python's bytes at exit aborts the process.
            parquet = pq.ParquetFile(file, pre_buffer=False)
            for batch in parquet.iter_batches(4096, columns=["doc_id", "source", "text"], use_threads=False):
                rows: list[Mapping[str, Any]] = batch.to_pylist()
                yield [Document.of_row(row, is_chat=row["source"] in chat) for row in rows if row["text"]]


def _first(documents: Iterable[Document], budget: int) -> list[Document]:
    kept = []
    for document in sorted(documents):
        if budget <= 0:
            break
        kept.append(document)
        budget -= len(document.read.encode())
    return kept


def _cut(document: Document, budget: int) -> Document:
    return document if document.transcript else replace(document, text=document.text[:budget])
