"""Reading the rows of every sheet of a workbook, with calamine."""

from collections.abc import Iterator
from typing import Any

from python_calamine import CalamineWorkbook, PasswordError, SheetTypeEnum

from lakemill_etl.readers.fields import missing
from lakemill_etl.readers.grids import HEADER_WITHIN_ROWS, Columns, filled, possible_headers
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.office import encrypted, package
from lakemill_etl.readers.rows import WHOLE_FILE, BadFile, ParsedRow, ReadOptions, Reject


def read(file: InputFile) -> Iterator[ParsedRow]:
    others: list[Reject] = []  # the sheets that have no text column
    has_text = False
    with package(file, "workbook") as stream:
        try:
            workbook = CalamineWorkbook.from_filelike(stream)
        except PasswordError:
            raise encrypted() from None
        for name in [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]:
            rows = workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
            head = [[str(_value(cell)) for cell in row] for row in rows[:HEADER_WITHIN_ROWS]]
            if headers := possible_headers(head, file.options):
                has_text, at = True, min(headers, key=lambda index: filled(head[index]) < 2)
                yield from (row._replace(member=name) for row in _rows(rows, at, head[at], file.options))
            elif rows:
                likeliest = min(head, key=lambda row: -min(filled(row), 2))
                others.append(missing(WHOLE_FILE, list(filter(None, likeliest)), file.options)._replace(member=name))
    if has_text:
        file.remarks.skipped += [f"{sheet.member}, which has {sheet.detail}" for sheet in others]
    else:
        yield from others


def _rows(rows: list[list[Any]], at: int, header: list[str], options: ReadOptions) -> Iterator[ParsedRow]:
    try:
        columns = Columns(header, options)
    except BadFile as bad:  # it costs only this sheet
        yield bad.row
        return
    for position, cells in enumerate(rows[at + 1 :], at + 2):
        repeats_header = cells == rows[at] and filled(header) > 1
        if any(str(cell).strip() for cell in cells) and not repeats_header:
            yield columns.row(position, [_value(cell) for cell in cells])


def _value(cell: Any) -> Any:
    """Excel stores every number as a float, and shows 7.0 as 7."""
    return int(cell) if type(cell) is float and cell.is_integer() and abs(cell) < 2**53 else cell
