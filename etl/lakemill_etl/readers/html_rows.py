"""Reading a web page's main text, with Resiliparse."""

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree
from w3lib.encoding import html_body_declared_encoding

from lakemill_etl.readers.encoding import decoded
from lakemill_etl.readers.fields import from_text
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.rows import WHOLE_FILE, ParsedRow, ReadOptions, Reject, too_deep, undecodable
from lakemill_etl.readers.text_rows import whole

# Elements that nest and must be closed. The parser's time grows with the square of their depth.
_NESTING_TAG = re.compile(r"<(/?)(?:div|section|article|span|blockquote|table|ul|ol|dl)[\s>]", re.I | re.A)


def read(file: InputFile) -> Iterator[ParsedRow]:
    data = whole(file, file.options.max_row_bytes)
    if isinstance(data, Reject):
        yield data
    elif (page := page_of(data, None, file)) is None:
        yield undecodable(WHOLE_FILE, file.options)
    else:
        yield from_page(WHOLE_FILE, page, {}, file.options)


def page_of(data: bytes, served_as: str | None, file: InputFile) -> str | None:
    """Decode a page as its label means to a browser, unless it is valid UTF-8: editors leave stale labels."""
    return (
        decoded(data, "utf-8")
        or decoded(data, served_as)
        or decoded(data, html_body_declared_encoding(data))
        or file.decode_whole(data)
    )


def from_page(position: int, page: str, columns: Mapping[str, Any], options: ReadOptions) -> ParsedRow:
    if page.count("<") > options.max_nesting and _depth(page) > options.max_nesting:
        return too_deep(position, options)
    tree = HTMLTree.parse(page)

    def text(main_content: bool) -> str:
        return extract_plain_text(tree, main_content=main_content, alt_texts=False, list_bullets=False)

    return from_text(position, text(True) or text(False), columns, options)


def _depth(page: str) -> int:
    return max(accumulate(-1 if closes else 1 for closes in _NESTING_TAG.findall(page)), default=0)
