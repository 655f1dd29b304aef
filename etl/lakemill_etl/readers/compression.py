"""Opening a file that may be compressed, cut short, or made to expand without end."""

import errno
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Protocol, cast

from xopen import xopen

from lakemill.errors import LakemillError
from lakemill_etl.readers.rows import MEGABYTE, BadFile, ReadOptions

BUFFER_BYTES = 1 << 20
_FREE_EXPANSION = 100 * MEGABYTE  # up to here, any ratio is harmless
_SUSPICIOUS_RATIO = 25
_NOT_THE_STORAGE = (None, errno.EINVAL, errno.ENOMEM)  # bad bytes can send a parser to any offset, or any size
_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")  # how pzstd begins a file, which xopen does not know


class Stored(Protocol):
    """A file's bytes: a `Location`, or a copy of a file in an archive."""

    @property
    def name(self) -> str: ...

    def open(self) -> BinaryIO: ...


@contextmanager
def decompressed(file: Stored, options: ReadOptions) -> Iterator[BinaryIO]:
    """Open a file's content, which is seekable unless compressed. The first bytes tell the codec, since names lie."""

    def look_ahead() -> None:
        with file.open() as again:
            probe, buffer = _Expanding(again, options, None), bytearray(BUFFER_BYTES)
            while probe.readinto(buffer):
                pass

    with file.open() as stored:
        content = _Expanding(stored, options, look_ahead)
        yield cast(BinaryIO, io.BufferedReader(content, BUFFER_BYTES)) if content.is_compressed else stored


def check_expansion(stored_bytes: int, expanded_bytes: int, options: ReadOptions) -> None:
    if expanded_bytes > max(options.max_expansion * stored_bytes, _FREE_EXPANSION):
        raise BadFile("expands_too_much", f"it expands over {options.max_expansion} times; raise ingest.max_expansion")


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turn whatever a library raises on bad bytes into BadFile. A failure of the disk or of S3 passes through."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BadFile | LakemillError) or getattr(error, "errno", None) not in _NOT_THE_STORAGE:
            raise
        if isinstance(error, EOFError):
            raise incomplete(what) from None
        cause = str(error).partition("\n")[0][:200].encode(errors="replace").decode() or type(error).__name__
        raise BadFile("damaged", f"the {what} is damaged ({cause})") from None


def incomplete(what: str) -> BadFile:
    return BadFile("incomplete", f"the {what} ends early; it is read once it is whole")


class _Nameless:
    """A stream without its name, by which xopen would choose the codec."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def __getattr__(self, attribute: str) -> Any:
        return None if attribute == "name" else getattr(self._stream, attribute)

    def readinto(self, buffer: Any) -> int:
        """Read a little at a time, so that the stream's position shows how much the output came from."""
        return cast(io.BufferedReader, self._stream).readinto(memoryview(buffer)[: 1 << 16])


class _Expanding(io.RawIOBase):
    """Decompresses a stream, and raises BadFile if it is cut short, is damaged or expands past the limit."""

    def __init__(self, stored: BinaryIO, options: ReadOptions, look_ahead: Callable[[], None] | None) -> None:
        self._stored, self._options, self._look_ahead, self._produced = stored, options, look_ahead, 0
        codec = "zst" if _SKIPPABLE_FRAME.match(stored.read(4)) else None
        stored.seek(0)
        nameless = cast(BinaryIO, _Nameless(stored))
        self._stream = xopen(nameless, "rb", threads=0, format=codec)
        self.is_compressed = self._stream is not nameless

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with parsing("compressed data"):
            data = self._stream.read(len(buffer))
        self._produced += len(data)
        consumed = self._stored.tell()
        check_expansion(consumed, self._produced, self._options)
        # Decompressing twice is far quicker than parsing millions of rows only to discard them.
        if self._look_ahead and self._produced > max(_SUSPICIOUS_RATIO * consumed, MEGABYTE):
            self._look_ahead()
            self._look_ahead = None
        buffer[: len(data)] = data
        return len(data)
