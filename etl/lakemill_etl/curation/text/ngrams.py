"""Hashed word n-grams that ignore case, punctuation and line breaks, in any script.

Where a script has no spaces, and past the 32nd letter of any run, each character is a unit of its own. An n-gram is the
shortest run of units whose weights add up to n words.
"""

from dataclasses import dataclass

import numpy as np

from lakemill_etl.curation.text.characters import (
    FOLDED,
    IDEOGRAPH,
    LAST,
    SPACE,
    SYLLABLE,
    WORDLIKE,
    Texts,
    character_table,
)
from lakemill_etl.curation.text.compiled import GOLDEN, compiled, mixed

WORD = 4  # the weight of a word between spaces
_LONGEST_WORD = 32
_SHARP_S, _S = ord("ß"), ord("s")


@dataclass(frozen=True)
class Hashes:
    """Each document's hashes, back to back."""

    values: np.ndarray  # uint64
    offsets: np.ndarray  # [documents + 1]


class Words:
    def __init__(self, texts: Texts, *, ideograph: int = WORD, syllable: int = WORD, join: bool = False) -> None:
        """Split texts into hashed words. Punctuation parts words, or with `join` vanishes ("it's" is "its")."""
        self._offsets = np.zeros(len(texts) + 1, np.int64)
        self._hashes, self._weights = np.empty(len(texts.points), np.uint64), np.empty(len(texts.points), np.uint8)
        _split(
            *(texts.points, texts.offsets, character_table(), ideograph, syllable, join),
            *(self._hashes, self._weights, self._offsets),
        )

    def counts(self) -> np.ndarray:
        return np.diff(self._offsets)

    def weights(self) -> np.ndarray:
        """Sum the weights of each document's words."""
        total = np.concatenate([[0], np.cumsum(self._weights[: self._offsets[-1]], dtype=np.int64)])
        return np.diff(total[self._offsets])

    def ngrams(self, weight: int, *, or_whole: bool = False) -> Hashes:
        """Hash each document's n-grams of this weight. With `or_whole`, a document too short for any is one itself."""
        values, offsets = np.empty(self._offsets[-1], np.uint64), np.zeros_like(self._offsets)
        powers = np.cumprod(np.array([1] + [GOLDEN] * weight, np.uint64))
        _slide(self._hashes, self._weights, self._offsets, weight, or_whole, powers, values, offsets)
        return Hashes(values[: offsets[-1]], offsets)


@compiled
def _split(
    points: np.ndarray,
    bounds: np.ndarray,
    table: np.ndarray,
    ideograph: int,
    syllable: int,
    join: bool,
    hashes: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
) -> None:
    count = 0
    for document in range(len(bounds) - 1):
        run, word = 0, np.uint64(0)
        for index in range(bounds[document], bounds[document + 1]):
            entry = table[min(points[np.uint64(index)], np.uint32(LAST))]
            if not entry & WORDLIKE:
                if entry & SPACE or not join:
                    run = 0
                continue
            letter = np.uint64(entry & FOLDED)
            if entry & (IDEOGRAPH | SYLLABLE):
                run, word, weight = -1, np.uint64(0), ideograph if entry & IDEOGRAPH else syllable
            elif run == 0 or run >= _LONGEST_WORD:
                word, weight = np.uint64(0), 1 if run else WORD
            else:
                count, weight = count - 1, WORD
            if letter == _SHARP_S:
                letter = np.uint64(_S)
                word = (word + letter) * GOLDEN
            word = (word + letter) * GOLDEN
            hashes[np.uint64(count)], weights[np.uint64(count)] = word, weight
            count, run = count + 1, run + 1
        offsets[document + 1] = count


@compiled
def _slide(
    hashes: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    wanted: int,
    or_whole: bool,
    powers: np.ndarray,
    values: np.ndarray,
    offsets: np.ndarray,
) -> None:
    count = 0
    for document in range(len(bounds) - 1):
        first, weight, window = bounds[document], 0, np.uint64(0)
        for last in range(first, bounds[document + 1]):
            window = window * GOLDEN + mixed(hashes[last])
            weight += weights[last]
            while weight >= wanted:
                values[count] = mixed(window)
                window -= mixed(hashes[first]) * powers[last - first]
                count, weight, first = count + 1, weight - weights[first], first + 1
        if or_whole and weight and count == offsets[document]:
            values[count] = mixed(window)
            count += 1
        offsets[document + 1] = count
