"""Removing spans from texts. Of the white space on both sides of one, the stronger break stays, so paragraphs do."""

import numpy as np
import pyarrow as pa

from lakemill_etl.curation.text.compiled import compiled
from lakemill_etl.curation.text.lines import is_space, utf8_of

_NEWLINE = ord("\n")


def without(texts: pa.Array, offsets: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    """Remove each text's spans of bytes. They begin at its place in `offsets`, are sorted, and may overlap."""
    data, bounds = utf8_of(texts)
    left, left_bounds = np.empty(len(data), np.uint8), np.zeros(len(bounds), np.int64)
    _remove(data, bounds, offsets, starts, ends, left, left_bounds)
    return pa.Array.from_buffers(pa.large_string(), len(texts), [None, pa.py_buffer(left_bounds), pa.py_buffer(left)])


@compiled
def _remove(
    data: np.ndarray,
    bounds: np.ndarray,
    offsets: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    left: np.ndarray,
    left_bounds: np.ndarray,
) -> None:
    size = 0
    for document in range(len(bounds) - 1):
        position, stop, first = bounds[document], bounds[document + 1], size
        for span in range(offsets[document], offsets[document + 1]):
            size = _copied(data, position, bounds[document] + starts[span], left, size)
            after = max(position, bounds[document] + ends[span])
            position = after
            while position < stop and is_space(data[position]):
                position += 1
            size = _joined(data, after, position, position == stop, left, first, size)
        size = left_bounds[document + 1] = _copied(data, position, stop, left, size)


@compiled
def _joined(data: np.ndarray, start: int, end: int, is_last: bool, left: np.ndarray, first: int, size: int) -> int:
    """Join the white space that `left` ends in with that from `start` to `end`, and return the new size of `left`."""
    text_end = size
    while text_end > first and is_space(left[text_end - 1]):
        text_end -= 1
    if is_last:
        return text_end
    breaks_before, indent_before = _breaks(left, text_end, size)
    breaks_after, indent_after = _breaks(data, start, end)
    if not breaks_after:
        return size if size > text_end or size == first else _copied(data, start, end, left, size)
    if text_end == first:
        return _copied(data, indent_after, end, left, first)
    if breaks_after >= breaks_before:
        return _copied(data, start, end, left, text_end)
    return _copied(data, indent_after, end, left, indent_before)  # the next line keeps its indentation


@compiled
def _breaks(data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """Count the line breaks, and find where the last line begins."""
    count, line = 0, start
    for index in range(start, end):
        if data[index] == _NEWLINE:
            count, line = count + 1, index + 1
    return count, line


@compiled
def _copied(data: np.ndarray, start: int, end: int, left: np.ndarray, size: int) -> int:
    count = max(end - start, 0)
    for index in range(count):
        left[np.uint64(size + index)] = data[np.uint64(start + index)]
    return size + count
