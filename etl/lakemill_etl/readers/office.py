"""Opening a Word, PowerPoint or Excel file, which is a zip archive unless it is old or encrypted."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from lakemill_etl.readers.compression import check_expansion, parsing
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.rows import BadFile

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # the container of Office 97, and of every encrypted Office file
_ENCRYPTED_PART = "EncryptedPackage".encode("utf-16-le")


@contextmanager
def package(file: InputFile, what: str) -> Iterator[BinaryIO]:
    """Open the file for its parser, if it is not encrypted and does not expand too much."""
    with file.seekable() as stream, parsing(what):
        if stream.read(len(_COMPOUND_FILE)) == _COMPOUND_FILE:
            if _ENCRYPTED_PART in stream.read():
                raise encrypted()
        elif zipfile.is_zipfile(stream):
            expanded = sum(part.file_size for part in zipfile.ZipFile(stream).infolist())
            check_expansion(stream.seek(0, 2), expanded, file.options)
        stream.seek(0)
        yield stream


def encrypted() -> BadFile:
    return BadFile("encrypted", "it needs a password; save a copy without one")
