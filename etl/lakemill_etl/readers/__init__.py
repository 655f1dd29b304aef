"""Turning one file into documents and rejected rows. Ingestion and `data preview` share this code."""

from collections.abc import Generator

from lakemill.storage import Location
from lakemill_etl.readers.dispatch import rows_of
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.remarks import Remarks
from lakemill_etl.readers.rows import ByteRange, ParsedRow, ReadOptions


def read_file(
    file: Location, options: ReadOptions, byte_range: ByteRange | None = None
) -> Generator[ParsedRow, None, Remarks]:
    """Yield every row of a file, or of one byte range of it, and return what was guessed or left unread.

    Raises BadFile to reject the whole file, along with any rows that were already yielded.
    """
    opened = InputFile(file, format_of(file.name, options.format) or "text", options, byte_range)
    yield from rows_of(opened)
    return opened.remarks
