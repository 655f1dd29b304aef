"""Giving a file to the reader of its format."""

from collections.abc import Iterator
from pkgutil import resolve_name

from lakemill import extras
from lakemill_etl.readers.formats import FORMATS
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.isolation import isolated
from lakemill_etl.readers.rows import ParsedRow


def rows_of(file: InputFile) -> Iterator[ParsedRow]:
    known = FORMATS[file.kind]
    if known.extra:
        extras.require(known.extra)
    reader = resolve_name(f"{__package__}.{known.reader}")  # only now, as some parsers are slow to import
    return isolated(reader, file) if known.isolated else reader(file)
