"""Reading the files of `curate.decontaminate`. Benchmarks name their fields freely, so every string in them counts."""

from lakemill.errors import UsageError
from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.records import read_strings
from lakemill_etl.readers.rows import BadFile

# A benchmark's folder may also hold its paper, its notebooks and the archive that it came in.
_FORMATS_IN_A_FOLDER = ("jsonl", "json", "csv", "tsv", "parquet", "text", "html")


def evaluation_items(home: Home) -> list[str]:
    """Read the distinct strings of all the evaluation files, sorted."""
    items: set[str] = set()
    for place in home.config.curate.decontaminate:
        files = [home.locate(info.uri) for info in home.locate(place).walk()]
        files = [file for file in files if file.uri == place or _holds_items(file)]
        if not files:
            raise UsageError(f"curate.decontaminate names {place}, which is no file or folder of text. Correct it.")
        for file in files:
            try:
                items.update(text.encode(errors="replace").decode() for text in read_strings(file))
            except BadFile as bad:
                raise UsageError(
                    f"Cannot read {file}, of curate.decontaminate ({bad.row.detail}). "
                    "Repair it, or save it as JSON Lines in UTF-8."
                ) from None
    return sorted(items)


def _holds_items(file: Location) -> bool:
    return format_of(file.name) in _FORMATS_IN_A_FOLDER and file.name[0] not in "._"
