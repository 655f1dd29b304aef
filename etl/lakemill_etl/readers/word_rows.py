"""Reading a Word file's body as one document, with python-docx."""

from collections.abc import Iterator
from typing import Any

import docx
from docx.oxml.ns import qn

from lakemill_etl.readers.fields import from_text
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.office import package
from lakemill_etl.readers.rows import WHOLE_FILE, ParsedRow

_PARAGRAPH, _RUN, _TABLE, _ROW, _CELL = map(qn, ("w:p", "w:r", "w:tbl", "w:tr", "w:tc"))
# Tracked deletions and moves, and the second copy of a text box that is kept for older programs.
_UNSEEN = (qn("w:del"), qn("w:moveFrom"), "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback")


def read(file: InputFile) -> Iterator[ParsedRow]:
    with package(file, "Word file") as stream:
        text = "\n\n".join(_blocks(docx.Document(stream).element.body))
    yield from_text(WHOLE_FILE, text, {}, file.options)


def _blocks(parent: Any) -> Iterator[str]:
    """Yield each paragraph and table. `Document.paragraphs` would miss tracked insertions, forms and text boxes."""
    for block in _outermost(parent, _PARAGRAPH, _TABLE):
        if block.tag == _TABLE:
            rows = ([" ".join(_blocks(cell)) for cell in _outermost(row, _CELL)] for row in _outermost(block, _ROW))
            texts = ["\n".join(map("\t".join, rows))]
        else:
            texts = ["".join(run.text for run in _outermost(block, _RUN)), *_blocks(block)]
        yield from filter(str.strip, texts)


def _outermost(parent: Any, *tags: str) -> Iterator[Any]:
    for child in parent:
        if child.tag in tags:
            yield child
        elif child.tag not in _UNSEEN:
            yield from _outermost(child, *tags)
