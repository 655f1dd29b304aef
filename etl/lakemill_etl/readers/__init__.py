"""Turning one file into documents and rejected rows. Ingestion and `data preview` share this code."""

from collections.abc import Generator, Iterator
from typing import BinaryIO

from lakemill.storage import Location
from lakemill_etl.readers import csv_rows, json_rows, text_rows
from lakemill_etl.readers.compression import decompressed
from lakemill_etl.readers.encoding import Decoder, as_utf8
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.rows import ReadOptions, Row, Span


def read_file(file: Location, options: ReadOptions, span: Span | None = None) -> Generator[Row, None, bool]:
    """Every row of a file, or of one span of it. Returns whether the encoding had to be guessed.

    Raises BadFile, possibly after some rows, if none of them count.
    """
    kind = format_of(file.name, options.format)
    if kind == "parquet":
        from lakemill_etl.readers import parquet_rows  # pyarrow is slow to import

        with decompressed(file, options) as stream:
            yield from parquet_rows.read(stream, options, span)
        return False
    decoder = Decoder(file, options)
    with as_utf8(file, options) as stream:
        yield from _read_text(kind, stream, decoder, options, span)
    return decoder.guessed


def _read_text(
    kind: str | None, stream: BinaryIO, decoder: Decoder, options: ReadOptions, span: Span | None
) -> Iterator[Row]:
    match kind:
        case "json" | "jsonl":
            return json_rows.read(stream, decoder, options, span)
        case "csv" | "tsv":
            return csv_rows.read(stream, decoder, options, tabs=kind == "tsv")
        case "lines":
            return text_rows.read_lines(stream, decoder, options)
        case _:
            return text_rows.read_whole(stream, decoder, options, html=kind == "html")
