"""MinHash signatures, cut into bands. Two documents are near-duplicates if they agree on a whole band."""

import hashlib

import numpy as np

from lakemill_etl.curation.rules import BANDS
from lakemill_etl.curation.text.characters import Texts
from lakemill_etl.curation.text.compiled import GOLDEN, compiled, mixed
from lakemill_etl.curation.text.ngrams import WORD, Hashes, Words
from lakemill_etl.curation.text.symbols import symbol_hashes

# A pair with Jaccard similarity s is found with probability 1 - (1 - s^10)^16: 99.9% at 0.9, and 0.17% at 0.4.
_ROWS = 10
_HASHES = BANDS * _ROWS
_SHINGLE_WORDS = 5
_SHORT_SHINGLES = 46  # a text of under 50 words has fewer
_FACTORS, _TERMS = np.frombuffer(hashlib.shake_128(b"lakemill").digest(8 * _HASHES), "<u4").reshape(2, -1) | 1


def shingles(words: Words) -> Hashes:
    return words.ngrams(_SHINGLE_WORDS * WORD, or_whole=True)


def band_keys(texts: Texts, hashes: Hashes) -> np.ndarray:
    """Hash each band of each document's signature: [documents, BANDS] of uint64, zero for one without words.

    In a short text one symbol may be the whole point, as in "C++" or `a * b`. Its keys also depend on its symbols.
    """
    keys = np.zeros((len(texts), BANDS), np.uint64)
    _sign(hashes.values.astype(np.uint32), hashes.offsets, _FACTORS, _TERMS, np.empty(_HASHES, np.uint32), keys)
    if len(short := np.flatnonzero((np.diff(hashes.offsets) < _SHORT_SHINGLES) & keys.any(axis=1))):
        keys[short] ^= symbol_hashes(texts, short)[:, None] << np.uint64(1)
    return keys


@compiled
def _sign(
    values: np.ndarray, offsets: np.ndarray, factors: np.ndarray, terms: np.ndarray, least: np.ndarray, keys: np.ndarray
) -> None:
    for document in range(len(keys)):
        start, stop = offsets[document], offsets[document + 1]
        if start == stop:
            continue
        least[:] = 0xFFFFFFFF
        for index in range(start, stop):
            value = values[np.uint64(index)]
            for row in range(_HASHES):  # the compiler turns this loop into vector instructions
                least[row] = min(least[row], np.uint32(value * factors[row] + terms[row]))
        for band in range(BANDS):
            key = np.uint64(band + 1)
            for row in range(band * _ROWS, (band + 1) * _ROWS):
                key = mixed(key * GOLDEN + least[row])
            keys[document, band] = key | np.uint64(1)
