"""The quality and repetition rules of Gopher (Rae et al., 2021, appendix A). Words are what lies between spaces."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from lakemill.config.curation import Gopher
from lakemill_etl.curation.text.characters import BREAK, LAST, LETTER, SPACE, WORDLIKE, Texts, character_table
from lakemill_etl.curation.text.compiled import GOLDEN, compiled, emptied, mixed, new_set, slot_of

_TOP, _LONGEST = 4, 10  # n-grams up to the first length are judged by the commonest, and longer ones by all repeats
_NEWLINE, _RETURN, _DOT, _ELLIPSIS, _HASH, _DASH, _BULLET = map(ord, "\n\r.…#-•")
_ONE = np.uint64(1)


@dataclass(frozen=True)
class _Words:
    hashes: np.ndarray
    ends: np.ndarray  # [words + 1]: the characters of all words before each
    offsets: np.ndarray  # [documents + 1]
    counts: np.ndarray  # [5, documents]: words that are not only symbols, their characters, words with a letter, #, …


def failures(texts: Texts, limits: Gopher) -> dict[str, np.ndarray]:
    """Map each rule to a mask of the documents that it drops. A rule is named after its limit; None turns it off."""
    found = {}
    for name, value in measures(texts, limits).items():
        if (limit := getattr(limits, name)) is not None:
            found[f"gopher_{name}"] = value < limit if name.startswith("min_") else value > limit
    return found


def measures(texts: Texts, limits: Gopher) -> dict[str, np.ndarray]:
    table, words = character_table(), _words(texts)
    real_words, real_characters, with_letters, hashes, ellipses = words.counts
    all_words, length = np.maximum(np.diff(words.offsets), 1), np.maximum(np.diff(texts.offsets), 1)
    line_counts, line_repeats, paragraph_repeats = np.zeros((3, 3, len(texts)), np.int64)
    stop_words, ngrams = np.zeros(len(texts), np.int64), np.zeros((_LONGEST + 1, len(texts)), np.int64)

    _count_lines(texts.points, texts.offsets, table, line_counts)
    _count_present(words.hashes, words.offsets, _hashed(tuple(limits.stop_words)), stop_words)
    pieces = np.empty((2, int(length.max()) + 2), np.uint64)
    slots = new_set(pieces.shape[1])  # memory is taken only where it is touched
    _count_repeats(texts.points, texts.offsets, table, 1, pieces, slots, line_repeats)
    _count_repeats(texts.points, texts.offsets, table, 2, pieces, slots, paragraph_repeats)
    _count_ngrams(words.hashes, words.ends, words.offsets, pieces, slots, np.empty(len(slots), np.int32), ngrams)

    lines, word_length = np.maximum(line_counts[0], 1), real_characters / np.maximum(real_words, 1)
    return {
        "min_words": real_words,
        "max_words": real_words,
        "min_word_length": word_length,
        "max_word_length": word_length,
        "max_hash_ratio": hashes / all_words,
        "max_ellipsis_ratio": ellipses / all_words,
        "max_bullet_lines": line_counts[1] / lines,
        "max_ellipsis_lines": line_counts[2] / lines,
        "min_alphabetic_words": with_letters / all_words,
        "min_stop_words": stop_words,
        "max_duplicate_paragraphs": paragraph_repeats[1] / paragraph_repeats[0],
        "max_duplicate_paragraph_characters": paragraph_repeats[2] / length,
        "max_duplicate_lines": line_repeats[1] / line_repeats[0],
        "max_duplicate_line_characters": line_repeats[2] / length,
        **{f"max_{'top' if n <= _TOP else 'duplicate'}_{n}gram": ngrams[n] / length for n in range(2, _LONGEST + 1)},
    }


def _words(texts: Texts) -> _Words:
    most = len(texts.points) // 2 + len(texts) + 1
    words = _Words(
        np.empty(most, np.uint64),
        np.empty(most + 1, np.int64),
        np.zeros(len(texts) + 1, np.int64),
        np.zeros((5, len(texts)), np.int64),
    )
    _split(texts.points, texts.offsets, character_table(), words.hashes, words.ends, words.offsets, words.counts)
    return words


@lru_cache(maxsize=1)
def _hashed(stop_words: tuple[str, ...]) -> np.ndarray:
    words = _words(Texts.of(pa.array([" ".join(stop_words)])))
    return np.unique(words.hashes[: words.offsets[-1]])


@compiled
def _split(
    points: np.ndarray,
    bounds: np.ndarray,
    table: np.ndarray,
    hashes: np.ndarray,
    ends: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
) -> None:
    count = ends[0] = 0
    for document in range(len(bounds) - 1):
        stop = bounds[document + 1]
        word, length, flags, dots, signs, ellipses = np.uint64(0), 0, 0, 0, 0, 0
        for index in range(bounds[document], stop + 1):
            point = points[np.uint64(index)] if index < stop else np.uint32(_NEWLINE)
            entry = table[min(point, np.uint32(LAST))]
            dots = dots + 1 if point == _DOT else 0
            if not entry & SPACE:
                word, length, flags = (word + point + _ONE) * GOLDEN, length + 1, flags | entry
                signs += point == _HASH
                if dots == 3 or point == _ELLIPSIS:
                    dots, ellipses = 0, ellipses + 1
            elif length:
                hashes[count], ends[count + 1] = mixed(word), ends[count] + length
                real = (flags & WORDLIKE) != 0
                counts[0, document] += real
                counts[1, document] += real * length
                counts[2, document] += (flags & LETTER) != 0
                count, word, length, flags = count + 1, np.uint64(0), 0, 0
        offsets[document + 1], counts[3, document], counts[4, document] = count, signs, ellipses


@compiled
def _count_lines(points: np.ndarray, bounds: np.ndarray, table: np.ndarray, counts: np.ndarray) -> None:
    """Count lines as `str.splitlines` does, those that start with a bullet, and those that end with an ellipsis."""
    for document in range(len(bounds) - 1):
        start, stop = bounds[document], bounds[document + 1]
        while start < stop:
            end = start
            while end < stop and not table[min(points[np.uint64(end)], np.uint32(LAST))] & BREAK:
                end += 1
            first, last = start, end - 1
            while first < end and table[min(points[first], np.uint32(LAST))] & SPACE:
                first += 1
            while last > first and table[min(points[last], np.uint32(LAST))] & SPACE:
                last -= 1
            counts[0, document] += 1
            if first < end:
                dots = last - first >= 2 and points[last] == points[last - 1] == points[last - 2] == _DOT
                counts[1, document] += points[first] == _DASH or points[first] == _BULLET
                counts[2, document] += dots or points[last] == _ELLIPSIS
            start = end + 1 + (end + 1 < stop and points[end] == _RETURN and points[end + 1] == _NEWLINE)


@compiled
def _count_present(hashes: np.ndarray, offsets: np.ndarray, wanted: np.ndarray, counts: np.ndarray) -> None:
    for document in range(len(counts)):
        for word in range(len(wanted)):
            for index in range(offsets[document], offsets[document + 1]):
                if hashes[np.uint64(index)] == wanted[word]:
                    counts[document] += 1
                    break


@compiled
def _count_repeats(
    points: np.ndarray,
    bounds: np.ndarray,
    table: np.ndarray,
    newlines: int,
    pieces: np.ndarray,
    slots: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Count lines (`newlines` 1) or paragraphs (2), those that repeat an earlier one, and the repeats' characters."""
    for document in range(len(bounds) - 1):
        index, stop, count = bounds[document], bounds[document + 1], 0
        while newlines > 1 and index < stop and table[min(points[index], np.uint32(LAST))] & SPACE:
            index += 1
        while newlines > 1 and index < stop and table[min(points[stop - 1], np.uint32(LAST))] & SPACE:
            stop -= 1
        while True:
            start, piece = index, np.uint64(0)
            while index < stop:
                point = points[np.uint64(index)]
                if point == _NEWLINE and (newlines == 1 or points[index + 1] == _NEWLINE):
                    break
                piece, index = (piece + point + _ONE) * GOLDEN, index + 1
            pieces[0, count], pieces[1, count] = mixed(piece) | _ONE, index - start
            count += 1
            if index == stop:
                break
            while index < stop and points[index] == _NEWLINE:
                index += 1
        mask, counts[0, document] = emptied(slots, count), count
        for index in range(count):
            slot = slot_of(slots, mask, pieces[0, index])
            if slots[slot]:
                counts[1, document] += 1
                counts[2, document] += np.int64(pieces[1, index])
            slots[slot] = pieces[0, index]


@compiled
def _count_ngrams(
    hashes: np.ndarray,
    ends: np.ndarray,
    offsets: np.ndarray,
    keys: np.ndarray,
    slots: np.ndarray,
    tallies: np.ndarray,
    characters: np.ndarray,
) -> None:
    """Count, for each n, the characters in the commonest n-gram's copies, or above _TOP in all repeated n-grams."""
    for document in range(len(offsets) - 1):
        start, words = offsets[document], offsets[document + 1] - offsets[document]
        for index in range(words):
            keys[0, index] = hashes[start + index]
        for n in range(2, min(words, _LONGEST) + 1):
            count = words - n + 1
            for index in range(count):
                keys[0, index] = (keys[0, index] * GOLDEN + hashes[np.uint64(start + index + n - 1)]) | _ONE
            mask, index, most = emptied(slots, count), 0, 0
            while index < count:
                slot = slot_of(slots, mask, keys[0, index])
                if slots[slot] and n > _TOP:
                    characters[n, document] += ends[start + index + n] - ends[start + index]
                    index += n
                    continue
                tallies[slot] = tallies[slot] + 1 if slots[slot] else 1
                slots[slot], keys[1, index] = keys[0, index], slot
                most, index = max(most, tallies[slot]), index + 1
            if n <= _TOP:
                first = 0
                while tallies[keys[1, first]] < most:
                    first += 1
                characters[n, document] = most * (ends[start + first + n] - ends[start + first] + n - 1)
            elif not characters[n, document]:  # then no longer n-gram repeats either
                break
