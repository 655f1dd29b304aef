"""The `default` filter: rules for clear junk, which assume no language, length or genre."""

import numpy as np

from lakemill_etl.curation.text.characters import DIGIT, GARBAGE, LAST, LETTER, SPACE, WORDLIKE, Texts, character_table
from lakemill_etl.curation.text.compiled import compiled, emptied, new_set, slot_of
from lakemill_etl.curation.text.ngrams import Hashes

_MEMORY = 1 << 15  # repeats are looked for among this many n-grams at a time: any long enough text repeats itself


def failures(texts: Texts, shingles: Hashes) -> dict[str, np.ndarray]:
    """Map each rule to a mask of the documents that it drops."""
    counts, distinct = np.zeros((4, len(texts)), np.int64), np.zeros(len(texts), np.int64)
    _count_characters(texts.points, texts.offsets, character_table(), counts)
    _count_distinct(shingles.values, shingles.offsets, new_set(_MEMORY), distinct)
    spaces, wordlike, garbage, switches = counts
    length, ngrams = np.diff(texts.offsets), np.diff(shingles.offsets)
    return {
        "garbled": garbage > 0.1 * length,
        "symbols_only": wordlike < 0.02 * (length - spaces),
        # Base64 switches between letters and digits at a quarter of its characters, and minified code at few.
        "encoded_data": (length >= 200) & (spaces < 0.02 * length) & (switches > 0.18 * length),
        "repetitive": (ngrams >= 40) & (distinct < 0.15 * ngrams),
    }


@compiled
def _count_characters(points: np.ndarray, offsets: np.ndarray, table: np.ndarray, counts: np.ndarray) -> None:
    for document in range(len(offsets) - 1):
        spaces = wordlike = garbage = switches = before = 0
        for index in range(offsets[document], offsets[document + 1]):
            point = points[np.uint64(index)]
            entry = table[min(point, np.uint32(LAST))]
            spaces += (entry & SPACE) != 0
            wordlike += (entry & WORDLIKE) != 0
            garbage += (entry & GARBAGE) != 0
            kind = (entry & (LETTER | DIGIT)) * (point < 128)
            switches += (kind | before) == LETTER | DIGIT
            before = kind
        counts[0, document], counts[1, document] = spaces, wordlike
        counts[2, document], counts[3, document] = garbage, switches


@compiled
def _count_distinct(values: np.ndarray, offsets: np.ndarray, slots: np.ndarray, distinct: np.ndarray) -> None:
    for document in range(len(distinct)):
        for start in range(offsets[document], offsets[document + 1], _MEMORY):
            stop = min(start + _MEMORY, offsets[document + 1])
            mask = emptied(slots, stop - start)
            for index in range(start, stop):
                key = values[index] | np.uint64(1)
                slot = slot_of(slots, mask, key)
                distinct[document] += slots[slot] == 0
                slots[slot] = key
