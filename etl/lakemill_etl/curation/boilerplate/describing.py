"""Hashing each line of a document, and deciding from its neighbours whether it could be boilerplate."""

import numpy as np
import pyarrow as pa

from lakemill_etl.curation.boilerplate.kinds import (
    CODE,
    COMMENT,
    FENCE,
    JSON,
    OPEN_COMMENT,
    PLAIN,
    PROLOGUE,
    SENTENCE,
    kind_of,
)
from lakemill_etl.curation.boilerplate.passages import ALONE, BEGINS_BLOCK, IN_MENU, WITH_BLOCK
from lakemill_etl.curation.text.compiled import GOLDEN, compiled, mixed
from lakemill_etl.curation.text.lines import Lines

_NEWLINE, _TAB, _SLASH, _STAR, _QUOTE = b'\n\t/*"'
_IN_JSON = np.isin(np.arange(256), list(b'{}[]"'))
_BYTES = np.arange(256)
# A character's width, by its first byte: those of Chinese, Japanese and Korean say about twice as much as a letter.
_WIDTHS = (((_BYTES < 0x80) | (_BYTES >= 0xC0)) + ((_BYTES >= 0xE3) & (_BYTES < 0xEE)).astype(int)).astype(np.uint8)
_WIDEST = 60_000
_IS_LETTER = np.array([byte >= 0x80 or chr(byte).isalnum() for byte in range(256)])


def describe(texts: pa.Array) -> pa.Array:
    """List each document's lines: their hash, place and width, and the flags that say how each may be removed."""
    lines = Lines.of(texts)
    count = len(lines.starts)
    hashes, widths = np.empty(count, np.uint64), np.empty(count, np.uint16)
    kinds, flags = np.zeros((2, count), np.uint8)
    _hash(lines.data, lines.starts, lines.ends, hashes, widths)
    _classify(lines.data, lines.bounds, lines.starts, lines.ends, lines.offsets, kinds, flags)
    _permit(lines.offsets, kinds, flags)
    shift = lines.bounds[lines.documents]
    starts, ends = ((each - shift).astype(np.int32) for each in (lines.starts, lines.ends))
    fields = {"hash": hashes, "start": starts, "end": ends, "width": widths, "flags": flags}
    values = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return pa.ListArray.from_arrays(lines.offsets.astype(np.int32), values)


@compiled
def _hash(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, hashes: np.ndarray, widths: np.ndarray) -> None:
    """Hash and measure the lines. One without a letter or a digit, such as a rule, has no width."""
    for line in range(len(starts)):
        value, width, has_letter = np.uint64(0), 0, False
        for index in range(starts[line], ends[line]):
            byte = data[np.uint64(index)]
            value, width, has_letter = (value + byte) * GOLDEN, width + _WIDTHS[byte], has_letter | _IS_LETTER[byte]
        hashes[line], widths[line] = mixed(value), min(width, _WIDEST) * has_letter


@compiled
def _classify(
    data: np.ndarray,
    bounds: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    offsets: np.ndarray,
    kinds: np.ndarray,
    flags: np.ndarray,
) -> None:
    """Give each line its kind, following what spans lines: fences, long strings, comments and JSON values.

    The lines that open and close a long comment become OPEN_COMMENT, and all of a fenced block FENCE.
    """
    for document in range(len(offsets) - 1):
        previous, before = bounds[document], -1
        in_fence = in_string = in_comment = False
        for line in range(offsets[document], offsets[document + 1]):
            start, end = starts[line], ends[line]
            breaks, indent = _gap(data, previous, start)
            kind, goes_on = kind_of(data, start, end, indent >= 2), in_comment
            quotes = _triple_quotes(data, start, end)
            if in_fence or kind == FENCE:
                kind, in_fence = FENCE, in_fence != (kind == FENCE)
            elif in_comment or (kind == OPEN_COMMENT and not in_string):
                in_comment = not _closes_comment(data, start, end)
                is_closed_early = not in_comment and data[end - 1] != _SLASH  # code follows it
                kind = CODE if is_closed_early else COMMENT if goes_on and in_comment else OPEN_COMMENT
            elif before == JSON and _IN_JSON[data[start]] and breaks < 2:
                kind = JSON
            elif in_string or (quotes and (kind != SENTENCE or data[start] == _QUOTE)):
                kind, in_string = CODE, in_string != (quotes % 2 == 1)
            is_like = kind == before != OPEN_COMMENT or (kind <= CODE and 0 <= before <= CODE)
            joins = (goes_on and kind != CODE) or (is_like and breaks < 2)
            kinds[line], flags[line] = kind, 0 if joins else BEGINS_BLOCK
            previous, before = end, kind


@compiled
def _gap(data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """Count the line breaks in the white space before a line, and measure its indentation."""
    breaks = indent = 0
    for index in range(start, end):
        breaks += data[index] == _NEWLINE
        indent = 0 if data[index] == _NEWLINE else indent + 1 + (data[index] == _TAB)
    return breaks, indent


@compiled
def _triple_quotes(data: np.ndarray, start: int, end: int) -> int:
    """Count Python's marks for a long string. Every third byte is enough to find them."""
    count, index = 0, start + 2
    while index < end:
        if data[np.uint64(index)] != _QUOTE:
            index += 3
        elif data[index - 1] == _QUOTE and data[index - 2] == _QUOTE:
            count, index = count + 1, index + 3
        else:
            index += 1
    return count


@compiled
def _closes_comment(data: np.ndarray, start: int, end: int) -> bool:
    found = False
    for index in range(start + 1, end):
        found |= data[index - 1] == _STAR and data[index] == _SLASH
    return found


@compiled
def _permit(offsets: np.ndarray, kinds: np.ndarray, flags: np.ndarray) -> None:
    """Say how each line may go. Of a program, only the comments that open it may."""
    for document in range(len(offsets) - 1):
        code = plain = sentences = 0
        for line in range(offsets[document], offsets[document + 1]):
            code += kinds[line] == CODE or kinds[line] == JSON
            plain += kinds[line] == PLAIN
            sentences += kinds[line] == SENTENCE
        is_program, in_header = not sentences and code >= 2 and 2 * code >= plain, True
        for line in range(offsets[document], offsets[document + 1]):
            kind = kinds[line]
            in_header = in_header and PROLOGUE <= kind <= OPEN_COMMENT
            if kind <= SENTENCE and not is_program:
                flags[line] |= ALONE | WITH_BLOCK | IN_MENU
            elif kind == COMMENT and in_header:
                flags[line] |= ALONE | WITH_BLOCK
            elif (kind == OPEN_COMMENT and in_header) or (kind == JSON and sentences):
                flags[line] |= WITH_BLOCK
