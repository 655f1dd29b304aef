"""What CSV files and sheets share: a header below title rows, and rows of cells under it."""

from collections.abc import Sequence
from typing import Any

from lakemill_etl.readers.fields import DEFAULT_ID_FIELD, from_record, matches
from lakemill_etl.readers.rows import BadFile, ParsedRow, ReadOptions

HEADER_WITHIN_ROWS = 50


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def possible_headers(rows: Sequence[Sequence[str]], options: ReadOptions) -> list[int]:
    """Find the rows that name a text field and have only titles above them."""
    named = (index for index, row in enumerate(rows) if any(matches(row, field) for field in options.text_fields))
    return [index for index in named if _only_titles(rows[:index], filled(rows[index]))]


def _only_titles(above: Sequence[Sequence[str]], width: int) -> bool:
    """If not, the row below them is data in which a cell happens to spell the field's name."""
    for row in reversed(above):
        if not filled(row):
            break
        if not row[0].startswith("#") and filled(row) >= max(width, 2):
            return False
    return True


class Columns:
    """Where the fields that a source names lie under a header."""

    def __init__(self, header: Sequence[str], options: ReadOptions) -> None:
        self._names, self._options = [name.strip() for name in header], options
        found = {field: matches(header, field) for field in (*options.columns, options.id_field or DEFAULT_ID_FIELD)}
        for field in options.columns:
            if len(found[field]) > 1:
                raise BadFile("ambiguous", f'{len(found[field])} columns are named "{field}"; rename all but one')
        self.texts = [found[field][0] for field in options.text_fields if found[field]]
        # An empty cell is null, except that an empty text is told from a missing one.
        self._places = [(field, at[0], "" if at[0] in self.texts else None) for field, at in found.items() if at]

    def row(self, position: int, cells: Sequence[Any]) -> ParsedRow:
        width = len(cells)
        record = {field: cells[at] if at < width and cells[at] != "" else empty for field, at, empty in self._places}
        return from_record(position, record, self._options, self._names)
