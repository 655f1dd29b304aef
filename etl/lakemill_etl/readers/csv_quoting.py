"""Telling how a CSV file quotes its cells: as the standard says, with Spark's backslashes, or not at all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from lakemill_etl.readers.csv_dialects import Dialect, Record
from lakemill_etl.readers.rows import ReadOptions

_BACKSLASH = "\\"
_ENOUGH_EVIDENCE = 200  # records


@dataclass(frozen=True)
class Verdict:
    dialect: Dialect
    is_proven: bool = True  # some cell is as only a writer of this dialect leaves it


@dataclass(frozen=True)
class _Fit:
    faults: int = 0  # records that the dialect cannot read
    proofs: int = 0  # records in which it reads an escaped quote


class Quoting:
    """The dialects that the source's settings leave open for one file. The first is the usual one."""

    def __init__(self, usual: Dialect, header: str, width: int, options: ReadOptions, *, tabs: bool) -> None:
        self.usual, self._width, self._quote = usual, width, usual.quote or ""
        self._escaped = replace(usual, escape=_BACKSLASH) if usual.quote and options.escape == "auto" else None
        # A writer that quotes its header quotes its rows, and one that is said to escape quotes has some.
        self._may_be_plain = options.quote == "auto" and not usual.escape and '"' not in header
        self._plain = replace(usual, quote=None) if self._may_be_plain and tabs else None

    def is_disputed(self, record: Record) -> bool:
        """Whether another dialect might read a record otherwise than the usual one."""
        text = "".join(record.lines)
        if not self._quote or self._quote not in text:
            return False
        if self._escaped and (_BACKSLASH * 2 in text or _BACKSLASH + self._quote in text or record.cells is None):
            return True
        return bool(self._plain and (text.startswith('"') or '\t"' in text)) or self.may_be_several(record)

    def may_be_several(self, record: Record) -> bool:
        """Whether a cell's line breaks may be the ends of rows, two of which hold a quote that is only text."""
        if not (self._may_be_plain and len(record.lines) > 1 and (self._plain or self._width > 1)):
            return False
        first, *later = [line.split(self.usual.delimiter) for line in record.lines if line.strip()]

        def is_row(cells: list[str]) -> bool:
            # Prose has few tabs but many commas, so between commas a row must also begin with a number, as the first.
            begins_alike = cells[0].strip() if self._plain else cells[0].isdigit() and first[0].isdigit()
            return len(cells) == self._width and bool(begins_alike)

        return len(first) == self._width and 2 * sum(map(is_row, later)) > len(later)

    def judge(self, records_under: Callable[[Dialect], Iterator[Record]]) -> Verdict:
        """Read the file under each dialect, and choose the one that fits it best."""
        fits = {each: self._fit(each, records_under(each)) for each in (self.usual, self._escaped) if each}
        best = min(fits, key=lambda each: (fits[each].faults - fits[each].proofs, fits[each].faults))
        faults, proofs = fits[best].faults, fits[best].proofs
        if self._plain and faults and self._fit(self._plain, records_under(self._plain)).faults + proofs < faults:
            return Verdict(self._plain)
        return Verdict(best, is_proven=proofs > 0)

    def guess(self, record: Record, verdict: Verdict) -> dict[str, str]:
        """Say how a record was read, by the setting that settles it, if the other dialects are not ruled out."""
        if verdict.dialect == self._plain:
            return {"quote": "with its quotes as part of the text"}
        if verdict.dialect == self._escaped:
            return {"escape": "with backslashes as escapes"}
        if verdict.is_proven or record.cells is None or not self._quote:
            return {}
        if self._escaped and any(
            _BACKSLASH * 2 in cell and _written(cell, self.usual) in "".join(record.lines) for cell in record.cells
        ):
            return {"escape": "with doubled backslashes as part of the text"}
        needs_quotes = len(record.lines) > 1 or "" in record.cells or any("\t" in cell for cell in record.cells)
        if self._plain and not needs_quotes and self.is_disputed(record):
            return {"quote": "without the quotes around some cells"}
        return {}

    def _fit(self, dialect: Dialect, records: Iterator[Record]) -> _Fit:
        faults = proofs = 0
        for record in records:
            cells = record.cells
            if cells is None or any(cells[self._width :]) or (cells and not dialect.quote and len(cells) < self._width):
                faults += 1
            elif dialect.quote and (quoting := [cell for cell in cells if self._quote in cell]):
                text = "".join(record.lines)
                proofs += any(_written(cell, dialect) in text for cell in quoting) and not self.may_be_several(record)
            if faults + proofs >= _ENOUGH_EVIDENCE:
                break
        return _Fit(faults, proofs)


def _written(cell: str, dialect: Dialect) -> str:
    """Quote a cell as a writer of the dialect would."""
    quote, escape = str(dialect.quote), dialect.escape
    inside = cell.replace(escape, escape * 2) if escape else cell
    return quote + inside.replace(quote, (escape or quote) + quote) + quote
