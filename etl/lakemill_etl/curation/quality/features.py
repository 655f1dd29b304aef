"""Hashed n-grams of a text in any script: words, pairs of words, and the last three letters of each word.

A punctuation mark, a line break and each character of a script without spaces count as words. Only endings keep their
case, and all digits are alike. Users' stored filters hold weights for these hashes, so they cannot change.
"""

import numpy as np

from lakemill_etl.curation.quality.stored import FEATURES
from lakemill_etl.curation.text.characters import (
    DIGIT,
    FOLDED,
    IDEOGRAPH,
    LAST,
    SPACE,
    SYLLABLE,
    WORDLIKE,
    Texts,
    character_table,
)
from lakemill_etl.curation.text.compiled import GOLDEN, compiled

_SHIFT = np.uint64(64 - (FEATURES - 1).bit_length())
_OF_PAIRS, _OF_ENDINGS = np.uint64(0xD6E8FEB86659FD93), np.uint64(0xBF58476D1CE4E5B9)
_POINT_BITS, _THREE_POINTS = np.uint64(21), np.uint64((1 << 63) - 1)
_ZERO, _BLANK, _NEWLINE = map(ord, "0 \n")


def features(texts: Texts) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of all documents' n-grams, back to back, and where each document's begin."""
    found, offsets = np.empty(3 * (len(texts.points) + len(texts)) + 2, np.uint32), np.zeros(len(texts) + 1, np.int64)
    _hash(texts.points, texts.offsets, character_table(), found, offsets)
    return found[: offsets[-1]], offsets


def mean_weights(texts: Texts, weights: np.ndarray) -> np.ndarray:
    """Average the weights of each document's n-grams, so that its length does not sway its score."""
    found, offsets = features(texts)
    sums = np.zeros(len(texts))
    _sum(found, offsets, weights, sums)
    return sums / np.maximum(np.diff(offsets), 1)


@compiled
def _hash(points: np.ndarray, bounds: np.ndarray, table: np.ndarray, found: np.ndarray, offsets: np.ndarray) -> None:
    count = 0
    for document in range(len(bounds) - 1):
        word = previous = ending = np.uint64(0)
        stop = bounds[document + 1]
        for index in range(bounds[document], stop + 1):
            point = points[np.uint64(index)] if index < stop else np.uint32(_BLANK)
            entry = table[min(point, np.uint32(LAST))]
            letter = np.uint64(_ZERO if entry & DIGIT else entry & FOLDED)
            if entry & WORDLIKE and not entry & (IDEOGRAPH | SYLLABLE):
                word = (word + letter) * GOLDEN
                ending = ending << _POINT_BITS | np.uint64(_ZERO if entry & DIGIT else point)
                continue
            if word:
                found[np.uint64(count)], found[np.uint64(count + 1)] = word >> _SHIFT, _pair(previous, word)
                found[np.uint64(count + 2)] = ((ending & _THREE_POINTS) * _OF_ENDINGS) >> _SHIFT
                count, previous, word, ending = count + 3, word, np.uint64(0), np.uint64(0)
            if point == _NEWLINE or not entry & SPACE:
                alone = letter * GOLDEN
                found[np.uint64(count)], found[np.uint64(count + 1)] = alone >> _SHIFT, _pair(previous, alone)
                count, previous = count + 2, alone
        offsets[document + 1] = count


@compiled
def _pair(first: np.uint64, second: np.uint64) -> np.uint64:
    return (((first >> np.uint64(17)) ^ second) * _OF_PAIRS) >> _SHIFT


@compiled
def _sum(found: np.ndarray, offsets: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    for document in range(len(sums)):
        total = 0.0
        for index in range(offsets[document], offsets[document + 1]):
            total += weights[found[np.uint64(index)]]
        sums[document] = total
