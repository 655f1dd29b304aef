"""Turning one file into documents and rejected rows. Ingestion and `data preview` share this code."""

from collections.abc import Generator, Iterator
from typing import BinaryIO

from lakemill.storage import Location
from lakemill_etl.readers import csv_rows, json_rows, text_rows
from lakemill_etl.readers.compression import decompressed
from lakemill_etl.readers.encoding import Decoder, as_utf8
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.rows import ByteRange, ParsedRow, ReadOptions


def read_file(
    file: Location, options: ReadOptions, byte_range: ByteRange | None = None
) -> Generator[ParsedRow, None, bool]:
    """Yield every row of a file, or of one byte range of it, and return whether the encoding had to be guessed.

    Raises BadFile to reject the whole file, along with any rows that were already yielded.
    """
    kind = format_of(file.name, options.format)
    if kind == "parquet":
        from lakemill_etl.readers import parquet_rows  # pyarrow is slow to import

        with decompressed(file, options) as stream:
            yield from parquet_rows.read(stream, options, byte_range)
        return False
    decoder = Decoder(file, options)
    with as_utf8(file, options) as stream:
        yield from _read_text(kind, stream, decoder, options, byte_range)
    return decoder.guessed


def _read_text(
    kind: str | None, stream: BinaryIO, decoder: Decoder, options: ReadOptions, byte_range: ByteRange | None
) -> Iterator[ParsedRow]:
    match kind:
        case "json" | "jsonl":
            return json_rows.read(stream, decoder, options, byte_range)
        case "csv" | "tsv":
            return csv_rows.read(stream, decoder, options, tabs=kind == "tsv")
        case "lines":
            return text_rows.read_lines(stream, decoder, options)
        case _:
            return text_rows.read_whole(stream, decoder, options, html=kind == "html")
