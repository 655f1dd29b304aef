"""Reading the records under `home`, so that a damaged one is named, with its remedy."""

import gzip
import zlib
from functools import cache
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter

from lakemill.errors import LakemillError
from lakemill.storage.location import Location

T = TypeVar("T")

REPAIR = "Run `lakemill repair`."


class DamagedFile(LakemillError):
    """Something that lakemill stored is missing, or is not what was written."""

    @classmethod
    def at(cls, file: Location | str, state: str = "damaged") -> Self:
        return cls(f"{file} is {state}. {REPAIR}")


class Unreadable(LakemillError):
    """A library could not read what lakemill stored, and did not say which file. `verify` can."""


def read_record(file: Location, kind: type[T]) -> T:
    """Read a JSON file that must be there, as a record or any other type that pydantic knows."""
    try:
        data = file.read_bytes()
        return _adapter(kind).validate_json(gzip.decompress(data) if file.name.endswith(".gz") else data)  # type: ignore[arg-type]
    except FileNotFoundError:
        raise DamagedFile.at(file, "missing") from None
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error):  # pydantic's message would quote the content
        raise DamagedFile.at(file) from None


def read_hint(file: Location, kind: type[T]) -> T | None:
    """Read a file that only saves work or words a message, so that nothing is lost with it."""
    try:
        return read_record(file, kind)
    except DamagedFile:
        return None


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
