"""Streaming the elements of a JSON array, with ijson."""

import re
from collections.abc import Generator
from decimal import Decimal
from typing import Any, BinaryIO

import ijson

from lakemill_etl.readers.rows import Number, ReadOptions

_BLOCK_BYTES = 1 << 16
_HALF_A_PAIR = re.compile(rb"\\u[dD][89abAB]..(?:[^\\]|\\[^u]|\\u[^dD]|\\u[dD][^c-fC-F])")  # ijson makes it a "?"


def elements(stream: BinaryIO, options: ReadOptions) -> Generator[tuple[int, Any], None, int | None]:
    """Yield each element with its number from 1, until one is broken, is past a limit or is not strict JSON.

    Return None if that never happens, and otherwise how many were yielded: ijson cannot read past such an element.
    """
    feed, count = _Feed(stream, options.max_row_bytes - 2 * _BLOCK_BYTES), 0
    try:
        for element in ijson.items(feed, "item", buf_size=_BLOCK_BYTES):
            value = _as_written(element, options.max_nesting)
            feed.held, count = 0, count + 1
            yield count, value
    except (ijson.JSONError, ValueError, ArithmeticError, RecursionError):
        return count
    return None


class _Feed:
    """Gives ijson the bytes, but not more than `limit` for one element."""

    def __init__(self, stream: BinaryIO, limit: int) -> None:
        self._stream, self._limit, self._tail = stream, limit, b""
        self.held = 0

    def read(self, size: int) -> bytes:
        block = self._stream.read(size)
        self.held += len(block)
        if self.held > self._limit or _HALF_A_PAIR.search(self._tail + block):
            raise ValueError
        self._tail = block[-12:]
        return block


def _as_written(value: Any, levels: int) -> Any:
    kind = type(value)
    if kind is dict or kind is list:
        if not levels:
            raise RecursionError
        for key, item in value.items() if kind is dict else enumerate(value):
            if type(item) is not str:
                value[key] = _as_written(item, levels - 1)
    return Number(value) if kind is int or kind is Decimal else value
