"""Asking, without Spark, which texts curation would take for near-duplicates."""

import zlib
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.chat.transcript import ROLES, TURN_MARK, spoken
from lakemill_etl.curation.dedup import minhash
from lakemill_etl.curation.rules import BANDS
from lakemill_etl.curation.text.characters import Texts, in_batches
from lakemill_etl.curation.text.compiled import GOLDEN
from lakemill_etl.curation.text.ngrams import Words

Strings: TypeAlias = Sequence[str] | pa.Array | pa.ChunkedArray


def near_duplicates_of(texts: Strings, batch: Strings) -> np.ndarray:
    """Whether each text of `batch` shares a MinHash band with one of `texts`."""
    keys = _keys_of_either(batch)
    return (np.isin(keys, _keys_of_either(texts)) & (keys != 0)).any(axis=1)


def conversation_keys(transcripts: Sequence[str]) -> np.ndarray:
    """Make band keys that two conversations share only if they share that band of what each role says.

    Taken as one text, they would be alike for a long system prompt, or for a long passage with another answer.
    """
    keys = np.zeros((len(transcripts), BANDS), np.uint64)
    for role in ROLES:
        texts = [spoken(text, [role]) for text in transcripts]
        own = band_keys(texts)
        for row in np.flatnonzero(~own.any(axis=1)):  # it has no words, so only equal text is alike
            own[row] = zlib.crc32(texts[row].encode())
        keys = (keys ^ keys >> np.uint64(31)) * np.uint64(GOLDEN) + own
    return keys | np.uint64(1)


def _keys_of_either(texts: Strings) -> np.ndarray:
    column = texts if isinstance(texts, pa.Array | pa.ChunkedArray) else pa.array(texts, pa.large_string())
    keys = band_keys(column)
    if len(rows := np.flatnonzero(pc.starts_with(column, TURN_MARK).fill_null(False))):
        keys[rows] = conversation_keys(column.take(rows).to_pylist())
    return keys


def band_keys(texts: Strings) -> np.ndarray:
    if not isinstance(texts, pa.Array | pa.ChunkedArray):
        texts = pa.array(texts, pa.large_string())
    batches = (Texts.of(batch).normalized() for batch in in_batches(texts))
    keys = [minhash.band_keys(batch, minhash.shingles(Words(batch))) for batch in batches]
    return np.concatenate([np.zeros((0, BANDS), np.uint64), *keys])
