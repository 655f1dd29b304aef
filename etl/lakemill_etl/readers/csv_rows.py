"""Reading CSV and TSV with any usual separator. Title rows are skipped, and damage costs only its own row."""

import csv
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import BinaryIO

from lakemill_etl.readers.encoding import Decoder
from lakemill_etl.readers.fields import DEFAULT_ID_FIELD, as_key, matches, missing
from lakemill_etl.readers.lines import any_lines
from lakemill_etl.readers.rows import BadFile, ParsedRow, ReadOptions, Reject, document, too_large, undecodable

_HEADER_WITHIN_LINES = 50
_NO_DELIMITER = "\ud800"  # decoding never yields it, so each line is one cell
_CHUNK_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class _Header:
    line: int  # counted from 1
    delimiter: str
    names: list[str]

    @property
    def spaced(self) -> bool:
        """Whether the writer puts a space after each separator."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def read(stream: BinaryIO, decode: Decoder, options: ReadOptions, *, tabs: bool) -> Iterator[ParsedRow]:
    csv.field_size_limit(_CHUNK_LIMIT)  # process-wide; our own limit on rows applies instead
    lines = any_lines(stream, options.max_row_bytes)
    head = list(islice(lines, _HEADER_WITHIN_LINES))
    delimiters = options.delimiter if options.delimiter != "auto" else "\t,;|" if tabs else ",;\t|"
    header = _find_header([_repair(line or "", decode) or "" for line in head], delimiters, options.text_field)
    if header is None:
        return
    texts, ids = matches(header.names, options.text_field), matches(header.names, options.id_field or DEFAULT_ID_FIELD)
    if len(texts) > 1:
        raise BadFile("ambiguous", f'{len(texts)} columns are named "{options.text_field}"; rename all but one')
    for position, cells in _records(chain(head[header.line :], lines), header, options):
        if isinstance(cells, Reject):
            yield cells
        elif not _is_padding(cells, header):
            yield _row(position, [_repair(cell, decode) for cell in cells], header, texts, ids, options)


def _row(
    position: int, cells: list[str | None], header: _Header, texts: list[int], ids: list[int], options: ReadOptions
) -> ParsedRow:
    width = len(header.names)
    if not texts:
        return missing(position, [name.strip() for name in header.names], options)
    if None in cells:
        return undecodable(position, options)
    named = max(index for index, name in enumerate(header.names) if name.strip()) + 1
    spills = len(cells) > width and any(cell and cell.strip() for cell in cells[width:])
    if spills or len(cells) <= texts[0] or len(cells) == 1 < named:
        detail = f"{len(cells)} cells under a header of {width}; check the row's quotes, or set delimiter"
        return Reject(position, "malformed", detail)
    key = as_key(cells[ids[0]]) if ids and ids[0] < len(cells) else None
    return document(position, cells[texts[0]], key, options)


def _repair(text: str, decode: Decoder) -> str | None:
    return text if text.isascii() else decode(text.encode(errors="surrogateescape"))


def _is_padding(cells: list[str], header: _Header) -> bool:
    """Whether a row is blank, or repeats the header where files were joined. A lone `""` is an empty document."""
    if cells == [""]:
        return False
    if not any(cell.strip(" \t\x1a") for cell in cells):
        return True
    return len(cells) > 1 and cells[1:] == header.names[1:] and cells[0].lstrip("\ufeff") == header.names[0]


def _find_header(lines: list[str], delimiters: str, field: str) -> _Header | None:
    """Find the row that names `field`, or else the likeliest header, so that the error can list its names."""
    tables = [[_Header(n, mark, _split(line, mark)) for n, line in enumerate(lines, 1)] for mark in delimiters]
    named = [row for table in tables for row in table if matches(row.names, field) and _only_titles_above(row, table)]
    if named:
        header = min(named, key=lambda row: (_filled(row) < 2, -min(len(row.names), 2), row.line, -len(row.names)))
        single = len(header.names) == 1 and len(delimiters) > 1
        return _Header(header.line, _NO_DELIMITER, header.names) if single else header
    rows = [row for table in tables for row in table if _filled(row)]
    return min(rows, key=lambda row: (_filled(row) < 2, row.line, -len(row.names)), default=None)


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.rstrip("\r\n")[:100_000]], delimiter=delimiter), [])
    return [cell.replace('"', "") if cell.startswith(' "') else cell for cell in cells]


def _filled(row: _Header) -> int:
    return sum(bool(name.strip()) for name in row.names)


def _only_titles_above(row: _Header, table: list[_Header]) -> bool:
    """Whether only title rows precede `row`. If not, it is data in which a cell happens to spell the field's name."""
    for above in reversed(table[: row.line - 1]):
        if not _filled(above):
            break
        if not above.names[0].startswith("#") and _filled(above) >= max(_filled(row), 2):
            return False
    return True


class _Feed:
    """Gives lines to the CSV parser, and takes back those that an unclosed quote swallowed."""

    def __init__(self, lines: Iterator[str | None], limit: int) -> None:
        self._lines, self._limit, self._size = lines, limit, 0
        self._returned: deque[str | None] = deque()
        self.taken: list[str | None] = []

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._lines)
        self.taken.append(line)
        self._size += len(line or "")
        if line is None or self._size > self._limit:
            raise OverflowError
        return line

    def start_record(self) -> None:
        self.taken, self._size = [], 0

    def keep_first_line_only(self) -> None:
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def _records(
    lines: Iterator[str | None], header: _Header, options: ReadOptions
) -> Iterator[tuple[int, list[str] | Reject]]:
    feed, position = _Feed(lines, options.max_row_bytes), header.line + 1
    reader = csv.reader(feed, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        feed.start_record()
        try:
            yield position, next(reader)
        except StopIteration:
            return
        except (csv.Error, OverflowError):
            feed.keep_first_line_only()
            line = feed.taken[0]
            yield position, too_large(position, options) if line is None else _salvage(position, line, header)
        position += len(feed.taken)


def _salvage(position: int, line: str, header: _Header) -> list[str] | Reject:
    """Read a line whose quotes are not CSV's: TSV often has no quoting, and some writers escape with a backslash."""
    if header.delimiter in ("\t", _NO_DELIMITER):
        cells = line.rstrip("\r\n").split(header.delimiter)
        if len(cells) == len(header.names):
            return cells
    if '\\"' in line:
        try:
            return next(csv.reader([line], delimiter=header.delimiter, escapechar="\\", strict=True))
        except csv.Error:
            pass
    return Reject(position, "malformed", "a quote is not closed, or text follows a closing quote")
