"""Reading plain text, Markdown and source code, with each file or each line as one document."""

from collections.abc import Iterator

from lakemill_etl.readers.fields import from_text
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.lines import numbered_lines
from lakemill_etl.readers.rows import WHOLE_FILE, ParsedRow, Reject, too_large, undecodable


def read_whole(file: InputFile) -> Iterator[ParsedRow]:
    data = whole(file, file.options.max_document_bytes * 2)  # CRLF to LF may halve it
    if isinstance(data, Reject):
        yield data
    elif (text := file.decode_whole(data)) is None:
        yield undecodable(WHOLE_FILE, file.options)
    else:
        yield from_text(WHOLE_FILE, with_line_feeds(text), {}, file.options)


def read_lines(file: InputFile) -> Iterator[ParsedRow]:
    options = file.options
    with file.utf8() as stream:
        for position, data in numbered_lines(stream, options.max_row_bytes):
            if data is None:
                yield too_large(position, options)
            elif (text := file.decode(data)) is None:
                yield undecodable(position, options)
            elif not text.isspace():
                yield from_text(position, text.rstrip("\r\n"), {}, options)


def whole(file: InputFile, limit: int) -> bytes | Reject:
    """Read all of a text file, unless it has more than `limit` bytes or is no text."""
    with file.utf8() as stream:
        data = stream.read(limit + 1)
    if len(data) > limit:
        return too_large(WHOLE_FILE, file.options)
    if b"\0" in data:
        return Reject(WHOLE_FILE, "undecodable", "the file holds NUL bytes; if it is UTF-16 text, set encoding")
    return data


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
