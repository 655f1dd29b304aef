"""Reading the files of `curate.decontaminate`. Benchmarks name their fields freely, so every string in them counts."""

import csv
import io
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lakemill.errors import UsageError
from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill_etl.readers import read_file
from lakemill_etl.readers.encoding import as_utf8
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.rows import BadFile, ParsedDocument, ReadOptions


def evaluation_items(home: Home) -> list[str]:
    """Read the distinct strings of all the evaluation files, sorted."""
    items: set[str] = set()
    for place in home.config.curate.decontaminate:
        files = [home.locate(info.uri) for info in home.locate(place).walk()]
        files = [file for file in files if file.uri == place or (format_of(file.name) and file.name[0] not in "._")]
        if not files:
            raise UsageError(f"curate.decontaminate names {place}, which is no file or folder of text. Correct it.")
        for file in files:
            try:
                items.update(text.encode(errors="replace").decode() for text in _strings(_parsed(file)))
            except (BadFile, ValueError, RecursionError, csv.Error, pa.ArrowException) as error:
                cause = error.row.detail if isinstance(error, BadFile) else error
                raise UsageError(
                    f"Cannot read {file}, of curate.decontaminate ({cause}). Repair it; text must be in UTF-8."
                ) from None
    return sorted(items)


def _parsed(file: Location) -> Any:
    kind, options = format_of(file.name), ReadOptions()
    if kind == "parquet":
        with file.open() as stream:
            return pq.ParquetFile(stream, pre_buffer=False).read(use_threads=False).to_pylist()
    if kind == "html":
        return [row.utf8.decode() for row in read_file(file, options) if isinstance(row, ParsedDocument)]
    with as_utf8(file, options) as stream:
        text = stream.read().decode("utf-8-sig")
    if kind in ("csv", "tsv"):
        return list(csv.reader(io.StringIO(text, newline=""), delimiter="," if kind == "csv" else "\t"))
    if kind in ("json", "jsonl"):
        return list(_json_values(text))
    return [text, text.splitlines()]  # wrapped prose, or an item a line


def _json_values(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(strict=False), 0
    while position < len(text):
        if text[position].isspace():
            position += 1
        else:
            value, position = decoder.raw_decode(text, position)
            yield value


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
