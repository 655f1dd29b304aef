"""Telling from a file's format whether it was cut short, without the library that reads it."""

import gzip
import json
import sqlite3
import zlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lakemill.errors import LakemillError
from lakemill.storage.location import Location

_AVRO_MARKER_BYTES = 16


def is_whole(file: Location, size: int) -> bool:
    """Whether a file ends where its format says. One of an unknown format counts as whole."""
    check = next((check for suffix, check in _CHECKS.items() if file.name.endswith(suffix)), None)
    if check is None:
        return True
    try:
        with file.open() as stream:
            return size > 0 and check(stream, size)
    except (ValueError, KeyError, TypeError, EOFError, gzip.BadGzipFile, zlib.error):
        return False


def open_database(path: Path) -> closing[sqlite3.Connection]:
    """Open an SQLite file without creating it."""
    return closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=60))


def is_whole_database(path: Path, *, every_page: bool) -> bool:
    """Whether SQLite can read a database. It notices a cut on opening, and other damage only by reading the pages."""
    try:
        with open_database(path) as database:
            database.execute("SELECT count(*) FROM sqlite_master").fetchone()
            [(page_size,)] = database.execute("PRAGMA page_size")
            if path.stat().st_size % page_size:
                return False
            return not every_page or database.execute("PRAGMA quick_check").fetchone() == ("ok",)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return False
        raise LakemillError(f"Cannot open {path}: {error}. Check who may use it, and who holds it.") from error


def _parses(data: bytes) -> bool:
    json.loads(data)
    return True


def _parquet(stream: BinaryIO, size: int) -> bool:
    stream.seek(max(4, size - 4))
    return stream.read() == b"PAR1"


def is_whole_avro(data: bytes) -> bool:
    """The header and every block end with the same random marker."""
    marker = data[-_AVRO_MARKER_BYTES:]
    is_schema = marker.isascii() and marker.decode().isprintable()  # the header's schema repeats itself too
    return data.count(marker) > 1 and not is_schema


def _safetensors(stream: BinaryIO, size: int) -> bool:
    length = int.from_bytes(stream.read(8), "little")
    tensors = json.loads(stream.read(min(length, size)))
    ends = (tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__")
    return bool(8 + length + max(ends, default=0) == size)


_CHECKS: dict[str, Callable[[BinaryIO, int], bool]] = {
    ".json": lambda stream, size: _parses(stream.read()),
    ".json.gz": lambda stream, size: _parses(gzip.decompress(stream.read())),
    ".jsonl": lambda stream, size: all(_parses(line) for line in stream.read().splitlines()),
    ".npy": lambda stream, size: np.load(stream) is not None,
    ".parquet": _parquet,
    ".avro": lambda stream, size: is_whole_avro(stream.read()),
    ".safetensors": _safetensors,
}
