"""The built-in annotators. Each imports its compiled loops only to measure, so that judging loads no numba."""

import unicodedata
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.chat.transcript import ROLES, messages_in
from lakemill.config.filters import Fineweb, Gopher
from lakemill_etl.curation import phones, redaction, rules
from lakemill_etl.curation.annotators.annotator import (
    Annotator,
    Batch,
    Columns,
    Conversations,
    Failures,
    OfStoredText,
    beyond_limits,
    marked,
)
from lakemill_etl.readers.rows import doc_id

if TYPE_CHECKING:
    from lakemill_etl.curation.annotators.overlap import Overlap


class Size(OfStoredText):
    follows_cuts = True
    carried = ("size",)

    def annotate(self, batch: Batch) -> Columns:
        return {"size": pc.binary_length(batch.texts).cast(pa.int64())}


class IsConversation(OfStoredText):
    """A topic that was read as text before may have left rows that the broker no longer has."""

    def annotate(self, batch: Batch) -> Columns:
        return {"is_text": np.array([not messages_in(text or "") for text in batch.texts.to_pylist()], bool)}

    def failures(self, columns: pa.Table) -> Failures:
        return {"not_a_conversation": marked(columns["is_text"])}


class DefaultFilter(Annotator):
    def annotate(self, batch: Batch) -> Columns:
        from lakemill_etl.curation.annotators import junk

        return dict(junk.failures(batch.characters, batch.shingles))

    def failures(self, columns: pa.Table) -> Failures:
        return {reason: marked(columns[reason]) for reason in columns.column_names}


@dataclass(eq=False)
class GopherFilter(Annotator):
    limits: Gopher

    def identity(self) -> Any:
        return self.limits.stop_words

    def annotate(self, batch: Batch) -> Columns:
        from lakemill_etl.curation.annotators import gopher

        return dict(gopher.measures(batch.characters, self.limits))

    def failures(self, columns: pa.Table) -> Failures:
        return beyond_limits("gopher", columns, self.limits)


@dataclass(eq=False)
class FinewebFilter(Annotator):
    limits: Fineweb
    carried = ("cuts",)

    def annotate(self, batch: Batch) -> Columns:
        from lakemill_etl.curation.annotators import fineweb

        return fineweb.measures(batch.texts)

    def failures(self, columns: pa.Table) -> Failures:
        return beyond_limits("fineweb", columns, self.limits)


@dataclass(eq=False)
class Contamination(Annotator):
    overlap: "Overlap"
    evaluation_id: str  # a hash of the text and the setting that `overlap` was made from
    follows_cuts = True  # a page's header may have stood in the middle of a question

    def identity(self) -> Any:
        return self.evaluation_id

    def annotate(self, batch: Batch) -> Columns:
        return {"contaminated": self.overlap.found_in(batch.normalized)}

    def annotate_conversations(self, conversations: Conversations) -> Columns:
        return self.annotate(conversations.said_by(*ROLES))

    def failures(self, columns: pa.Table) -> Failures:
        return {"contaminated": marked(columns["contaminated"])}


@dataclass(eq=False)
class Language(Annotator):
    wanted: list[str]

    def annotate(self, batch: Batch) -> Columns:
        from lakemill_etl.curation.annotators.languages import languages_of

        return {"language": pa.array(languages_of(batch.texts), pa.string())}

    def failures(self, columns: pa.Table) -> Failures:
        is_wanted = pc.is_in(columns["language"], pa.array(self.wanted))
        return {"language": marked(pc.and_not(columns["language"].is_valid(), is_wanted))}


class Signature(Annotator):
    """The keys of a document's MinHash bands, for `dedup: near`."""

    follows_cuts = True
    carried = ("bands",)

    def annotate(self, batch: Batch) -> Columns:
        from lakemill_etl.curation.dedup import minhash

        return _as_bands(minhash.band_keys(batch.normalized, batch.shingles))

    def annotate_conversations(self, conversations: Conversations) -> Columns:
        from lakemill_etl.curation.dedup.similarity import conversation_keys

        return _as_bands(conversation_keys([text or "" for text in conversations.stored.texts.to_pylist()]))


def _as_bands(keys: np.ndarray) -> Columns:
    return {"bands": pa.Array.from_buffers(pa.binary(8 * rules.BANDS), len(keys), [None, pa.py_buffer(keys)])}


class Composed(OfStoredText):
    """The doc_id that a text would have in Unicode's composed form, if it is in another. For `dedup: exact`."""

    follows_cuts = True
    carried = ("composed_id",)

    def annotate(self, batch: Batch) -> Columns:
        ids: list[str | None] = [None] * len(batch.texts)
        for row in np.flatnonzero(~pc.string_is_ascii(batch.texts).to_numpy(zero_copy_only=False)):
            if not unicodedata.is_normalized("NFC", text := batch.texts[row].as_py()):
                ids[row] = doc_id(unicodedata.normalize("NFC", text).encode())
        return {"composed_id": pa.array(ids, pa.string())}


class Redacted(OfStoredText):
    """A hash of the redacted text, where the patterns that `text_version` names do not alone determine it."""

    follows_cuts = True
    carried = ("redacted_id",)

    def identity(self) -> Any:
        return [redaction.VERSION, phones.version()]

    def annotate(self, batch: Batch) -> Columns:
        ids: list[str | None] = [None] * len(batch.texts)
        suspects = np.flatnonzero(phones.may_hold_one(batch.texts))
        for row, text in zip(suspects, redaction.by_patterns(batch.texts.take(suspects)).to_pylist(), strict=True):
            if (redacted := phones.redact(text)) != text:
                ids[row] = doc_id(redacted.encode())
        return {"redacted_id": pa.array(ids, pa.string())}


class Remainder(Annotator):
    """What cuts have left of a document: its hash, and whether it has any word."""

    carried = ("cut_id",)

    def annotate(self, batch: Batch) -> Columns:
        ids = [doc_id(text.as_buffer()) for text in batch.texts]
        return {"cut_id": pa.array(ids, pa.string()), "wordless": batch.words.counts() == 0}

    def failures(self, columns: pa.Table) -> Failures:
        return {rules.ONLY_BOILERPLATE: marked(columns["wordless"])}
