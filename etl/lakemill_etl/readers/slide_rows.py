"""Reading a PowerPoint deck as one document, with python-pptx: each slide's text and tables, and then its notes."""

from collections.abc import Iterable, Iterator
from typing import Any

import pptx
from pptx.shapes.group import GroupShape

from lakemill_etl.readers.fields import from_text
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.office import package
from lakemill_etl.readers.rows import WHOLE_FILE, ParsedRow


def read(file: InputFile) -> Iterator[ParsedRow]:
    texts: list[str] = []
    with package(file, "PowerPoint file") as stream:
        for slide in pptx.Presentation(stream).slides:
            texts += _texts(slide.shapes)
            if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame):
                texts.append(notes.text)
    text = "\n\n".join(filter(str.strip, texts)).replace("\v", "\n")  # a line break inside a paragraph
    yield from_text(WHOLE_FILE, text, {}, file.options)


def _texts(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        if isinstance(shape, GroupShape):
            yield from _texts(shape.shapes)
        elif shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            yield "\n".join("\t".join(cell.text for cell in row.cells) for row in shape.table.rows)
