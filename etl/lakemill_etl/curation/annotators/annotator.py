"""What every step of curation is: it measures documents into columns, and judges them by those columns alone."""

import unicodedata
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from lakemill.chat.transcript import ASSISTANT, USER, spoken
from lakemill.config.section import Section
from lakemill.storage.hashing import digest

if TYPE_CHECKING:
    from lakemill_etl.curation.text.characters import Texts
    from lakemill_etl.curation.text.ngrams import Hashes, Words

Columns = dict[str, np.ndarray | pa.Array]
Failures = dict[str, np.ndarray]  # each reason, with a mask of the documents that it drops; the first that applies wins


@dataclass
class Batch:
    """Some documents, with the readings of their text that annotators share. Each of those imports numba."""

    texts: pa.Array
    metadata: pa.Array | None = None

    @cached_property
    def characters(self) -> "Texts":
        from lakemill_etl.curation.text.characters import Texts

        return Texts.of(self.texts)

    @cached_property
    def normalized(self) -> "Texts":
        return self.characters.normalized()

    @cached_property
    def words(self) -> "Words":
        from lakemill_etl.curation.text.ngrams import Words

        return Words(self.normalized)

    @cached_property
    def shingles(self) -> "Hashes":
        from lakemill_etl.curation.dedup.minhash import shingles

        return shingles(self.words)


class Conversations:
    """Some transcripts, and the batches of text that annotators read in their place."""

    def __init__(self, stored: Batch) -> None:
        self.stored = stored
        self._batches: dict[tuple[str, ...], Batch] = {}

    def said_by(self, *roles: str) -> Batch:
        if roles not in self._batches:
            texts = [spoken(text or "", roles) for text in self.stored.texts.to_pylist()]
            self._batches[roles] = Batch(pa.array(texts, self.stored.texts.type), self.stored.metadata)
        return self._batches[roles]


class Annotator(ABC):
    """One step. Its columns are cached by `content_id`, so whatever only `failures` uses stays out of `identity`.

    Steps are keys of dicts, so one that is a dataclass needs `eq=False`.
    """

    version: ClassVar[int] = 1  # raised whenever the same text would give other columns
    on_demand: ClassVar[bool] = False  # it is slow, or a user's: it sees only what earlier steps have left
    follows_cuts: ClassVar[bool] = False  # it describes the curated text, so it runs again on what cuts leave
    carried: ClassVar[tuple[str, ...]] = ()  # the columns that later stages of curation need

    @property
    def reads_metadata(self) -> bool:
        return False

    def identity(self) -> Any:
        """Return the settings that change the columns, as JSON values."""
        return None

    @cached_property
    def content_id(self) -> str:
        return digest([type(self).__name__, self.version, unicodedata.unidata_version, self.identity()])[:16]

    @abstractmethod
    def annotate(self, batch: Batch) -> Columns:
        """Measure each document by itself, the same way every time. No column may hold its text."""

    def annotate_conversations(self, conversations: Conversations) -> Columns:
        """Measure each conversation. A filter reads the dialogue, without the system prompt or the roles' names."""
        return self.annotate(conversations.said_by(USER, ASSISTANT))

    def failures(self, columns: pa.Table) -> Failures:
        return {}


class OfStoredText(Annotator):
    """A step that describes the text as the tables hold it, be it a document or a transcript."""

    def annotate_conversations(self, conversations: Conversations) -> Columns:
        return self.annotate(conversations.stored)


def marked(column: pa.ChunkedArray) -> np.ndarray:
    """Read a column of flags, of which a document that was not asked has none."""
    return column.fill_null(False).to_numpy()


def beyond_limits(prefix: str, measures: pa.Table, limits: Section) -> Failures:
    """Compare each measure with the limit of its name, which starts with min_ or max_. None turns a limit off."""
    found = {}
    for name in measures.column_names:
        if (limit := getattr(limits, name, None)) is not None:
            values = measures[name].to_numpy()
            found[f"{prefix}_{name}"] = values < limit if name.startswith("min_") else values > limit
    return found
