"""Cutting a CSV file's lines into records, under one way of quoting cells."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

NO_DELIMITER = "\ud800"  # decoding never yields it, so each line is one cell
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}  # as PostgreSQL, MySQL and Hive escape them


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str | None = '"'
    escape: str | None = None  # without one, a quote inside a quoted cell is doubled
    spaced: bool = False  # the writer puts a space after each delimiter


class Record(NamedTuple):
    position: int  # of its first line
    lines: list[str]  # none if its line is too long
    cells: list[str] | None  # None if its quotes are broken, and it is then only its first line


class Records:
    """Iterates over records. A record that cannot be read costs its first line, and the next begins after that."""

    def __init__(self, lines: Iterator[str | None], dialect: Dialect, limit: int, position: int = 1) -> None:
        csv.field_size_limit(2**31 - 1)  # process-wide; `limit` applies instead
        self._lines, self._limit, self._position = lines, limit, position
        self._returned: deque[str | None] = deque()
        self._taken: list[str] = []
        self._size = 0
        self._use(dialect)

    def __iter__(self) -> "Records":
        return self

    def __next__(self) -> Record:
        self._taken, self._size, cells = [], 0, None
        try:
            cells = next(self._reader) if self.dialect.quote else self._unquoted()
        except (csv.Error, OverflowError):
            self._returned.extendleft(reversed(self._taken[1:]))
            del self._taken[1:]
        record = Record(self._position, self._taken, cells)
        self._position += len(self._taken) or 1
        return record

    def again(self, record: Record, dialect: Dialect) -> None:
        """Go back to the record that was read last, and read on under another dialect."""
        self._returned.extendleft(reversed(record.lines))
        self._position = record.position
        self._use(dialect)

    def _use(self, dialect: Dialect) -> None:
        self.dialect = dialect
        feed = _Calls(self._escaped_line if dialect.escape else self._line)
        self._reader = csv.reader(
            feed, delimiter=dialect.delimiter, quotechar=dialect.quote, skipinitialspace=dialect.spaced, strict=True
        )

    def _line(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._lines)
        if line is None:
            self._returned.extendleft([None] if self._taken else [])
            raise OverflowError
        self._taken.append(line)
        self._size += len(line)
        if self._size > self._limit:
            raise OverflowError
        return line

    def _escaped_line(self) -> str:
        """Rewrite escapes as doubled quotes. `csv`'s own escapechar would also eat the backslash of C:\\temp."""
        opening = str(self.dialect.quote) if self._taken else ""  # a record goes on only inside a quoted cell
        quoted_cell, escapes = _patterns(self.dialect)
        doubled = {str(self.dialect.quote): str(self.dialect.quote) * 2}
        line = opening + self._line()
        line = quoted_cell.sub(lambda cell: escapes.sub(lambda pair: doubled.get(pair[1], pair[1]), cell[0]), line)
        return line[len(opening) :]

    def _unquoted(self) -> list[str]:
        text, delimiter, escape = self._line().rstrip("\r\n"), self.dialect.delimiter, self.dialect.escape
        if not escape:
            return text.split(delimiter) if text else []
        while (len(text) - len(text.rstrip(escape))) % 2:  # the line break is escaped
            try:
                text += "\n" + self._line().rstrip("\r\n")
            except StopIteration:
                raise csv.Error from None
        cells = [""]
        for index, part in enumerate(re.split(f"{re.escape(escape)}(.)", text, flags=re.S)):
            first, *others = [_CONTROLS.get(part, part)] if index % 2 else part.split(delimiter)
            cells[-1] += first
            cells += others
        return cells if text else []


def cells_of(line: str, dialect: Dialect) -> list[str] | None:
    """Read one line as a whole record, or return None if its quotes are broken."""
    return next(Records(iter([line]), dialect, len(line))).cells


class _Calls:
    """Iterates over a function's results. Unlike a generator, it goes on after an error or an end."""

    def __init__(self, function: Callable[[], str]) -> None:
        self._function = function

    def __iter__(self) -> "_Calls":
        return self

    def __next__(self) -> str:
        return self._function()


@cache
def _patterns(dialect: Dialect) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Match a quoted cell, as far as it lies in the line; and an escaped quote or escape."""
    delimiter, quote, escape = (re.escape(str(mark)) for mark in (dialect.delimiter, dialect.quote, dialect.escape))
    inside = f"(?:[^{quote}{escape}]++|{escape}.|{quote}{quote})*+"
    cell = f"(?:^|(?<={delimiter})){' *' * dialect.spaced}{quote}{inside}"
    return re.compile(cell, re.S), re.compile(f"{escape}([{quote}{escape}])")
