"""The file that a reader is given, and the ways to open it."""

import io
import mmap
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import BinaryIO, cast

from lakemill_etl.readers.compression import BUFFER_BYTES, Stored, decompressed
from lakemill_etl.readers.encoding import as_utf8, decoded, guess_encoding, peek, stated_encoding
from lakemill_etl.readers.remarks import Remarks
from lakemill_etl.readers.rows import ByteRange, ReadOptions

_IN_MEMORY_BYTES = 16 << 20


class Copy:
    """A stream's bytes, kept in memory or in a temporary file that has no name and so cannot be left behind."""

    def __init__(self, name: str, stream: BinaryIO) -> None:
        self.name = name
        self._data: bytes | mmap.mmap = stream.read(_IN_MEMORY_BYTES)
        if len(self._data) == _IN_MEMORY_BYTES:
            with tempfile.TemporaryFile() as file:
                file.write(self._data)
                shutil.copyfileobj(stream, file, BUFFER_BYTES)
                file.flush()
                self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def open(self) -> BinaryIO:
        if isinstance(self._data, bytes):
            return io.BytesIO(self._data)
        import pyarrow as pa

        return cast(BinaryIO, io.BufferedReader(pa.BufferReader(self._data), BUFFER_BYTES))


@dataclass
class InputFile:
    stored: Stored
    kind: str
    options: ReadOptions
    byte_range: ByteRange | None = None
    remarks: Remarks = field(default_factory=Remarks)

    @contextmanager
    def seekable(self) -> Iterator[BinaryIO]:
        """Open the decompressed bytes, for a parser that jumps about in them."""
        with decompressed(self.stored, self.options) as stream:
            yield stream if stream.seekable() else Copy(self.stored.name, stream).open()

    @contextmanager
    def utf8(self) -> Iterator[BinaryIO]:
        """Open a text file. Give each row to `decode`, so that a bad byte costs one row."""
        with as_utf8(self.stored, self.options) as stream:
            if not stream.seekable() and self.options.encoding == "auto" and str(self._stated).endswith(("-le", "-be")):
                self.remarks.guesses["encoding"] = f"as {self._stated}"
            yield stream

    def decode(self, row: bytes) -> str | None:
        """Return the text of one of the file's rows, or None if the row is damaged."""
        return self._as_text(row, None)

    def decode_whole(self, document: bytes) -> str | None:
        """Return the text of a document that is all there is to judge its encoding by, or None if it is damaged."""
        return self._as_text(document, [document])

    def _as_text(self, data: bytes, evidence: list[bytes] | None) -> str | None:
        with suppress(UnicodeDecodeError):
            return data.decode()
        if self._stated:
            return None
        encoding = guess_encoding(evidence) if evidence else self._guessed
        if text := decoded(data, encoding):
            self.remarks.guesses["encoding"] = f"as {str(encoding).replace('win', 'Win')}"
        return text

    @cached_property
    def _stated(self) -> str | None:
        with decompressed(self.stored, self.options) as stream:
            return stated_encoding(peek(stream), self.options)

    @cached_property
    def _guessed(self) -> str | None:
        with decompressed(self.stored, self.options) as stream:
            return guess_encoding(iter(partial(stream.readline, BUFFER_BYTES), b""))
