"""Erasure in what may quote a document: reports, caches, error messages and logs."""

import json
import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.lineage.erasures import REMOVED
from lakemill.pipeline.runs import Run
from lakemill.storage.home import Home

_OPENING, _SHORTEST = 24, 8  # letters and digits
_OPENINGS_AT_ONCE = 500
_NOT_ALPHANUMERIC = r"[^\pL\pN]+"


class Quotes:
    """Finds the lines that quote the start of some documents, whatever their spacing, case and escapes."""

    def __init__(self, texts: Iterable[str]) -> None:
        spellings = [spelling for text in texts for spelling in (text[:200], repr(text[:200]), json.dumps(text[:200]))]
        openings = {opening[:_OPENING] for opening in _plain(spellings).to_pylist() if len(opening) >= _SHORTEST}
        self._openings = sorted(openings)

    def among(self, lines: list[str]) -> list[bool]:
        plain, found = _plain(lines), pa.repeat(False, len(lines))
        for start in range(0, len(self._openings), _OPENINGS_AT_ONCE):
            pattern = "|".join(self._openings[start : start + _OPENINGS_AT_ONCE])
            found = pc.or_(found, pc.match_substring_regex(plain, pattern))
        return found.to_pylist()

    def removed_from(self, text: str) -> str:
        lines = text.split("\n")
        unwrapped = [
            line.replace("\\n", " ") for line in lines
        ]  # an entry of Airflow's log is broken to fit the screen
        found = zip(lines, self.among(lines), self.among(unwrapped), strict=True)
        return "\n".join(REMOVED if any(quoted) else line for line, *quoted in found)


def erase_quotes(home: Home, quotes: Quotes) -> None:
    for folder in (home.reports, home.cache):  # both are built again when they are needed
        folder.delete()
    for run in Run.newest_first(home):
        for stage, record in run.records().items():
            if record.error and (error := quotes.removed_from(record.error)) != record.error:
                run.save(stage, record.model_copy(update={"error": error}))
    for info in [*home.runs.walk(), *home.airflow.walk()]:
        if re.search(r"\.(txt|log)$", info.uri):
            file = home.locate(info.uri)
            text = file.read_bytes().decode(errors="replace")
            if (cleaned := quotes.removed_from(text)) != text:
                file.write_bytes(cleaned.encode())


def _plain(texts: list[str]) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_lower(pa.array(texts, pa.large_string())), _NOT_ALPHANUMERIC, "")
