"""Reading plain text, Markdown and HTML, with each file or each line as one document."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import BinaryIO

from lakemill_etl.readers.encoding import Decoder
from lakemill_etl.readers.lines import numbered_lines
from lakemill_etl.readers.rows import (
    WHOLE_FILE,
    ParsedRow,
    ReadOptions,
    Reject,
    document,
    too_deep,
    too_large,
    undecodable,
)

_CHARSET = re.compile(rb"""<meta[^>]{0,200}charset\s*=\s*["']?([\w-]+)""", re.I)
# Elements that nest and must be closed. The parser's time grows with the square of their depth.
_NESTING_TAG = re.compile(r"<(/?)(?:div|section|article|span|blockquote|table|ul|ol|dl)[\s>]", re.I)


def read_whole(stream: BinaryIO, decode: Decoder, options: ReadOptions, *, html: bool) -> Iterator[ParsedRow]:
    limit = options.max_row_bytes if html else options.max_document_bytes * 2  # CRLF to LF may halve it
    data = stream.read(limit + 1)
    if len(data) > limit:
        yield too_large(WHOLE_FILE, options)
    elif b"\0" in data:
        yield Reject(WHOLE_FILE, "undecodable", "the file holds NUL bytes; if it is UTF-16 text, set encoding")
    elif (text := (_as_declared(data) if html else None) or decode(data)) is None:
        yield undecodable(WHOLE_FILE, options)
    elif html and _depth(text) > options.max_nesting:
        yield too_deep(WHOLE_FILE, options)
    else:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        yield document(WHOLE_FILE, _main_text(text) if html else text, None, options)


def read_lines(stream: BinaryIO, decode: Decoder, options: ReadOptions) -> Iterator[ParsedRow]:
    for position, data in numbered_lines(stream, options.max_row_bytes):
        if data is None:
            yield too_large(position, options)
        elif (text := decode(data)) is None:
            yield undecodable(position, options)
        elif not text.isspace():
            yield document(position, text.rstrip("\r\n"), None, options)


def _as_declared(data: bytes) -> str | None:
    """Decode a page in its declared charset, unless it is valid UTF-8: editors leave stale declarations."""
    declared = _CHARSET.search(data[:4096])
    name = declared[1].decode().lower() if declared else "utf-8"
    for encoding in ("utf-8", "cp1252" if name in ("iso-8859-1", "latin1", "us-ascii") else name):
        try:
            return data.decode(encoding)
        except (ValueError, LookupError):
            continue
    return None


def _depth(page: str) -> int:
    return max(accumulate(-1 if closes else 1 for closes in _NESTING_TAG.findall(page)), default=0)


def _main_text(page: str) -> str:
    from resiliparse.extract.html2text import extract_plain_text

    def extract(main_content: bool) -> str:
        return extract_plain_text(page, main_content=main_content, alt_texts=False, list_bullets=False)

    return extract(True) or extract(False)
