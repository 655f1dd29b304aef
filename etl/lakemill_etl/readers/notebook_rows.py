"""Reading a Jupyter notebook as one document: its prose and its code, without the outputs."""

import json
from collections.abc import Iterator
from typing import Any

from lakemill_etl.readers.compression import parsing
from lakemill_etl.readers.fields import from_text
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.rows import WHOLE_FILE, ParsedRow, Reject
from lakemill_etl.readers.text_rows import whole, with_line_feeds


def read(file: InputFile) -> Iterator[ParsedRow]:
    data = whole(file, file.options.max_row_bytes)
    if isinstance(data, Reject):
        yield data
        return
    with parsing("notebook"):
        text = "\n\n".join(_cells(json.loads(data)))
    yield from_text(WHOLE_FILE, with_line_feeds(text), {}, file.options)


def _cells(notebook: dict[str, Any]) -> Iterator[str]:
    language = notebook.get("metadata", {}).get("language_info", {}).get("name", "")
    for sheet in notebook.get("worksheets") or [notebook]:  # version 3 has worksheets, and calls code "input"
        for cell in sheet["cells"]:
            source = "".join(cell.get("source") or cell.get("input") or "").strip("\n")
            if source.strip():
                yield f"```{language}\n{source}\n```" if cell["cell_type"] == "code" else source
