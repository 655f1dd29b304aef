"""Hashing a text's symbols: all that is no word, but for the punctuation that prose varies freely."""

import numpy as np

from lakemill_etl.curation.text.characters import FOLDED, LAST, LETTER, SPACE, WORDLIKE, Texts, character_table
from lakemill_etl.curation.text.compiled import GOLDEN, compiled, mixed

_SYMBOL, _NOTHING, _STOP, _HYPHEN = range(4)
_ROLES = np.zeros(0x3020, np.uint8)
_ROLES[list(map(ord, "\"'‘’‚“”„«»‹›「」『』¿¡–—…、。،؛؟।\u00ad\u200b\u200c\u200d\u200e\u200f"))] = _NOTHING
_ROLES[list(map(ord, ".,;:!?"))] = _STOP
_ROLES[list(map(ord, "-\u2010"))] = _HYPHEN
_BLANK = ord(" ")


def symbol_hashes(texts: Texts, documents: np.ndarray) -> np.ndarray:
    """Hash these documents' symbols in order, each with the letters around it. The hash is zero if there are none."""
    hashes = np.zeros(len(documents), np.uint64)
    _hash(texts.points, texts.offsets, documents, character_table(), hashes)
    return hashes


@compiled
def _hash(points: np.ndarray, bounds: np.ndarray, documents: np.ndarray, table: np.ndarray, hashes: np.ndarray) -> None:
    for number in range(len(documents)):
        start, stop = bounds[documents[number]], bounds[documents[number] + 1]
        value, letter, before = np.uint64(0), np.uint64(0), np.uint32(SPACE)
        after_symbol = False
        for index in range(start, stop):
            point = points[index]
            entry = table[min(point, np.uint32(LAST))]
            if entry & WORDLIKE:
                letter = np.uint64(entry & FOLDED)
                value, after_symbol = mixed(value + letter) if after_symbol else value, False
            elif not entry & SPACE:
                following = points[index + 1] if index + 1 < stop else np.uint32(_BLANK)
                if _counts(point, before, following, table[min(following, np.uint32(LAST))]):
                    value = mixed(value * GOLDEN + (letter << np.uint64(21)) + np.uint64(point))
                    after_symbol = True
            before = entry
        hashes[number] = value


@compiled
def _counts(point: int, before: int, following: int, after: int) -> bool:
    """A stop counts only inside something, as in 1.5 or !=, and a hyphen unless it joins two words."""
    role = _ROLES[point] if point < len(_ROLES) else _SYMBOL
    if role == _STOP:
        return following < 128 and not after & SPACE and _ROLES[following] != _NOTHING and _ROLES[following] != _STOP
    if role == _HYPHEN:
        return not before & after & LETTER
    return role == _SYMBOL
