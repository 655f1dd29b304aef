"""Reading CSV and TSV with any usual separator. Title rows are skipped, and damage costs only its own row."""

import csv
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice

from lakemill_etl.readers.csv_dialects import NO_DELIMITER, Dialect, Record, Records, cells_of
from lakemill_etl.readers.csv_quoting import Quoting, Verdict
from lakemill_etl.readers.grids import HEADER_WITHIN_ROWS, Columns, filled, possible_headers
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.lines import any_lines
from lakemill_etl.readers.rows import BadFile, ParsedRow, ReadOptions, Reject, too_large, undecodable

_BROKEN_QUOTES = "a quote is not closed, or text follows a closing quote; correct the row, or set quote or escape"


@dataclass(frozen=True)
class Header:
    line: int  # counted from 1
    delimiter: str
    names: list[str]


class Table:
    """A CSV file's header, and the cells of the rows below it. Without `has_titles`, its first row is the header."""

    def __init__(self, file: InputFile, *, has_titles: bool = True) -> None:
        self._file, self._options, self._lines = file, file.options, _lines(file)
        self._head = list(islice(self._lines, HEADER_WITHIN_ROWS))
        head = ["" if line is None or (has_titles and _has_bad_byte(line)) else line for line in self._head]
        self.header = _find_header(head, file, has_titles)

    def rows(self) -> Iterator[tuple[int, list[str]] | Reject]:
        """Yield the line and cells of each row that is not blank."""
        header, is_open = self.header, False
        for record in self.records():
            if isinstance(record, Reject):
                yield record
            elif not record.lines:
                yield too_large(record.position, self._options)
            elif record.cells is None or (is_open and _closes_quote(record)):
                is_open = record.cells is None and not (is_open and record.lines[0].count('"') % 2)
                yield Reject(record.position, "malformed", _BROKEN_QUOTES)
            elif any(map(_has_bad_byte, record.lines)):
                yield undecodable(record.position, self._options)
            elif not _is_padding(record.cells, header):
                yield record.position, record.cells

    def records(self) -> Iterator[Record | Reject]:
        """Yield the records below the header. The quoting is judged at the first that could be read in two ways."""
        header, options = self.header, self._options
        if not header.names:
            return
        tabs = header.delimiter == "\t" or (header.delimiter == NO_DELIMITER and self._file.kind == "tsv")
        usual, first = _usual_dialect(header, options), self._head[header.line - 1] or ""
        quoting = Quoting(usual, first, len(header.names), options, tabs=tabs)
        lines = chain(self._head[header.line :], self._lines)
        records = Records(lines, quoting.usual, options.max_row_bytes, header.line + 1)
        verdict: Verdict | None = None
        for record in records:
            if verdict is None and quoting.is_disputed(record):
                verdict = quoting.judge(self._records_under)
                records.again(record, verdict.dialect)
            elif verdict and not verdict.is_proven and quoting.may_be_several(record):
                yield from _ambiguous(record)
            else:
                self._file.remarks.guesses |= quoting.guess(record, verdict) if verdict else {}
                yield self._salvaged(record, records.dialect) if record.cells is None and record.lines else record

    def _records_under(self, dialect: Dialect) -> Iterator[Record]:
        with closing(_lines(self._file)) as lines:
            yield from Records(islice(lines, self.header.line, None), dialect, self._options.max_row_bytes)

    def _salvaged(self, record: Record, dialect: Dialect) -> Record:
        """Read a line that is quoted unlike the rest of its file, as far as the settings leave that open."""
        others = []
        if self._options.quote == "auto" and dialect.delimiter in ("\t", NO_DELIMITER):
            others.append(replace(dialect, quote=None))
        if self._options.escape == "auto":
            others.append(replace(dialect, escape=None if dialect.escape else "\\"))
        readings = (cells_of(record.lines[0], other) for other in others)
        return record._replace(cells=next((row for row in readings if len(row or ()) == len(self.header.names)), None))


def read(file: InputFile) -> Iterator[ParsedRow]:
    table = Table(file)
    names = table.header.names
    columns = Columns(names, file.options)
    named = max((index for index, name in enumerate(names, 1) if name.strip()), default=0)
    fewest = max(min(columns.texts, default=0) + 1, min(named, 2))
    for row in table.rows():
        if isinstance(row, Reject):
            yield row
        elif columns.texts and (len(row[1]) < fewest or filled(row[1][len(names) :])):
            yield misfit(row[0], row[1], table.header)
        else:
            yield columns.row(*row)


def misfit(position: int, cells: list[str], header: Header) -> Reject:
    detail = f"{len(cells)} cells under a header of {len(header.names)}; check the row's quotes, or set delimiter"
    return Reject(position, "malformed", detail)


def _lines(file: InputFile) -> Generator[str | None, None, None]:
    """Yield decoded lines. A line that is too long is None, and in a damaged one the bad bytes stay escaped."""
    with file.utf8() as stream:
        for line in any_lines(stream, file.options.max_row_bytes):
            if line and _has_bad_byte(line):
                yield file.decode(line.encode(errors="surrogateescape")) or line
            else:
                yield line


def _has_bad_byte(line: str) -> bool:
    try:
        return not (line.isascii() or line.encode())
    except UnicodeEncodeError:
        return True


def _usual_dialect(header: Header, options: ReadOptions) -> Dialect:
    quote = {"auto": '"', "none": None}.get(options.quote, options.quote)
    escape = None if options.escape in ("auto", "none", quote) else options.escape
    spaced = len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:])
    return Dialect(header.delimiter, quote, escape, spaced)


def _ambiguous(record: Record) -> Iterator[Reject]:
    detail = (
        f"lines {record.position} to {record.position + len(record.lines) - 1} are either one row with a quoted cell, "
        """or several whose quotes are only text; set quote to none for several, or to '"' for one"""
    )
    return (
        Reject(position, "ambiguous", detail)
        for position in range(record.position, record.position + len(record.lines))
    )


def _closes_quote(record: Record) -> bool:
    """Whether a row is the end of a quoted cell whose beginning was rejected."""
    return any(cell.endswith('"') and cell.count('"') % 2 for cell in record.cells or ()) and (
        "".join(record.lines).count('"') % 2 == 1
    )


def _is_padding(cells: list[str], header: Header) -> bool:
    """Whether a row is blank, or repeats the header where files were joined. A lone `""` is an empty document."""
    if cells == [""]:
        return False
    if not any(cell.strip(" \t\x1a") for cell in cells):
        return True
    return len(cells) > 1 and cells[1:] == header.names[1:] and cells[0].lstrip("\ufeff") == header.names[0]


def _find_header(lines: list[str], file: InputFile, has_titles: bool) -> Header:
    """Find the row that names a text field, or else the likeliest header, so that the error can list its names."""
    options = file.options
    marks = options.delimiter if options.delimiter != "auto" else "\t,;|" if file.kind == "tsv" else ",;\t|"
    usable = [mark for mark in marks if mark not in (options.quote, options.escape)]
    if not usable:
        raise BadFile("ambiguous", "the delimiter is also the quote or the escape; change one of these settings")
    tables = {mark: [_split(line, mark, options) for line in lines] for mark in usable}
    every = [Header(line, mark, names) for mark, rows in tables.items() for line, names in enumerate(rows, 1)]
    rows = [row for row in every if filled(row.names)]
    if not has_titles:
        return min(rows, key=lambda row: (row.line, len(row.names) < 2), default=Header(0, ",", []))
    named = [
        Header(at + 1, mark, table[at]) for mark, table in tables.items() for at in possible_headers(table, options)
    ]
    if not named:
        return min(rows, key=lambda row: (filled(row.names) < 2, row.line, -len(row.names)), default=Header(0, ",", []))
    header = min(named, key=lambda row: (filled(row.names) < 2, -min(len(row.names), 2), row.line, -len(row.names)))
    return replace(header, delimiter=NO_DELIMITER) if len(header.names) == 1 < len(marks) else header


def _split(line: str, delimiter: str, options: ReadOptions) -> list[str]:
    quote = options.quote if len(options.quote) == 1 else '"'
    cells = next(csv.reader([line.rstrip("\r\n")[:100_000]], delimiter=delimiter, quotechar=quote), [])
    return [cell.replace(quote, "") if cell.startswith(f" {quote}") else cell for cell in cells]
