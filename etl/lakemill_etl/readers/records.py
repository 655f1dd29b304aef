"""Reading every field of a user's small file, for what is no source: questions, prompts and benchmarks."""

import csv
import json
import logging
from collections.abc import Iterator
from typing import Any

from lakemill.storage import Location
from lakemill_etl.readers import csv_rows, json_rows
from lakemill_etl.readers.compression import parsing
from lakemill_etl.readers.dispatch import rows_of
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.grids import filled
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.rows import BadFile, Number, ParsedDocument, ReadOptions, Reject

log = logging.getLogger(__name__)

Record = tuple[int, dict[str, Any]]  # a line's or row's number, and its fields


def read_records(location: Location) -> Iterator[Record | Reject]:
    """Yield each row of a JSON, CSV, TSV or Parquet file, or a Reject in its place. Any other name means JSON Lines.

    A CSV file's values are all text. A fault of the whole file is a last Reject, at position 0.
    """
    file = InputFile(location, format_of(location.name) or "jsonl", ReadOptions())
    try:
        if file.kind in ("csv", "tsv"):
            yield from _csv_records(file)
        elif file.kind == "parquet":
            yield from enumerate(_parquet_records(file), 1)
        else:
            yield from (_json_record(position, value) for position, value in json_rows.values(file))
    except BadFile as bad:
        yield bad.row
    _warn(file)


def read_strings(location: Location) -> Iterator[str]:
    """Yield every string in a file, whatever its fields are called. Raises BadFile if any part is unreadable."""
    # Lines that may be one quoted cell are taken as one: their words count either way.
    file = InputFile(location, format_of(location.name) or "text", ReadOptions(quote='"'))
    if file.kind == "parquet":
        yield from _strings(_parquet_records(file))
    elif file.kind in ("csv", "tsv"):
        yield from _csv_cells(file)
    elif file.kind in ("json", "jsonl"):
        with parsing("JSON"):
            yield from _strings(list(json_rows.values_in(_text(file))))
    elif file.kind == "text":
        yield from (text := _text(file), *text.splitlines())  # wrapped prose, or an item a line
    else:
        for row in rows_of(file):
            if isinstance(row, ParsedDocument):
                yield row.utf8.decode()
            elif isinstance(row, Reject) and row.reason != "empty_text":
                raise BadFile(row.reason, row.detail)
    _warn(file)


def _warn(file: InputFile) -> None:
    for how in file.remarks.guesses.values():
        log.warning("Read %s %s, which is a guess. If that is wrong, save it as JSON Lines in UTF-8.", file.stored, how)


def _json_record(position: int, value: Any) -> Record | Reject:
    if isinstance(value, dict):
        return position, _with_numbers(value)
    return value if isinstance(value, Reject) else Reject(position, "not_an_object", "not an object with named fields")


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    return json.loads(value) if isinstance(value, Number) else value


def _csv_records(file: InputFile) -> Iterator[Record | Reject]:
    table = csv_rows.Table(file, has_titles=False)
    names = [name.strip() for name in table.header.names]
    for row in table.rows():
        if isinstance(row, Reject):
            yield row
        elif filled(row[1][len(names) :]):
            yield csv_rows.misfit(row[0], row[1], table.header)
        else:
            yield row[0], dict(zip(names, row[1], strict=False))


def _csv_cells(file: InputFile) -> Iterator[str]:
    _text(file)  # refuses a damaged byte
    table = csv_rows.Table(file, has_titles=False)
    yield from table.header.names
    for record in table.records():
        if isinstance(record, Reject) or not record.lines:
            raise BadFile("too_large", f"line {record.position} is too long")
        yield from record.cells or next(csv.reader(record.lines, delimiter=table.header.delimiter), [])


def _parquet_records(file: InputFile) -> list[dict[str, Any]]:
    import pyarrow.parquet as pq

    with file.seekable() as stream, parsing("Parquet file"):
        return pq.ParquetFile(stream, pre_buffer=False).read(use_threads=False).to_pylist()


def _text(file: InputFile) -> str:
    with file.utf8() as stream:
        text = file.decode_whole(stream.read())
    if text is None:
        raise BadFile("undecodable", "it is not valid UTF-8")
    return text


def _strings(value: Any) -> Iterator[str]:
    if type(value) is str:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
