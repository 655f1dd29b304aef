"""Decoding text as people save it: UTF-8, UTF-16, UTF-32 or Windows-1252, with or without a byte order mark."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, BinaryIO, cast

from lakemill.storage import Location
from lakemill_etl.readers.compression import BUFFER_BYTES, decompressed
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.rows import ReadOptions

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BAD_BYTE = "\udcff"  # becomes 0xFF, which is never valid UTF-8, so the damage stays within its row
codecs.register_error("lakemill-mark", lambda error: (_BAD_BYTE, cast(UnicodeDecodeError, error).end))

# Other code pages and random damage give long runs, or the characters that Western text hardly uses.
_UNLIKE_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}|[\x80-\xff]{6}|[\xfe\xff](?![a-z])")
GUESSED = "Read %s as Windows-1252, for want of valid UTF-8. If accented letters are wrong, set %s."
_ENOUGH_EVIDENCE = 1000  # lines with bytes beyond ASCII
_LINES_THAT_HIDE_ONE = 50  # among this many, a single odd line is damage rather than an encoding


def peek(stream: BinaryIO) -> bytes:
    """Return a stream's next bytes, without consuming them."""
    if not stream.seekable():
        return cast(io.BufferedReader, stream).peek(BUFFER_BYTES)
    start, head = stream.tell(), stream.read(1 << 16)
    stream.seek(start)
    return head


@contextmanager
def as_utf8(file: Location, options: ReadOptions) -> Iterator[BinaryIO]:
    """Open a file's content, converted to UTF-8 if it is known to be in another encoding."""
    with decompressed(file, options) as stream:
        head = peek(stream)
        encoding = _announced(head, options.encoding)
        if codecs.lookup(encoding).name != "utf-8":
            yield cast(BinaryIO, io.BufferedReader(_Transcoding(stream, encoding), BUFFER_BYTES))
            return
        if head.startswith(codecs.BOM_UTF8):
            stream.read(len(codecs.BOM_UTF8))
        yield stream


def _announced(head: bytes, configured: str) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if configured != "auto":
        return {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(codecs.lookup(configured).name, configured)
    even, odd = head[0:4096:2], head[1:4096:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > max(len(high) // 10, 8 * low.count(0)):
            return encoding
    return "utf-8"


class Decoder:
    """Decodes a file's rows one at a time, so that a bad byte costs one row."""

    def __init__(self, file: Location, options: ReadOptions) -> None:
        self._file, self._options = file, options
        self.guessed = False

    @property
    def name(self) -> str:
        return self._file.name

    def __call__(self, data: bytes) -> str | None:
        try:
            return data.decode()
        except UnicodeDecodeError:
            if not (self._is_windows_1252 and _looks_western(data)):
                return None
        self.guessed = True
        return data.decode("cp1252")

    @cached_property
    def _is_windows_1252(self) -> bool:
        """Whether invalid UTF-8 in this file is another encoding rather than damage. Asked only once some is met."""
        with decompressed(self._file, self._options) as stream:
            head = peek(stream)
            if (
                self._options.encoding != "auto"
                or head.startswith(tuple(_MARKS))
                or _announced(head, "auto") != "utf-8"
            ):
                return False
            lines = western = other = 0
            while western + other < _ENOUGH_EVIDENCE and (block := stream.read(BUFFER_BYTES)):
                for line in block.splitlines():
                    lines += 1
                    if not line.isascii():
                        fits = not _is_utf8(line) and _looks_western(line)
                        western, other = western + fits, other + (not fits)
        one_document = format_of(self.name, self._options.format) in ("text", "html")
        return western > other and (western > 1 or lines < _LINES_THAT_HIDE_ONE or one_document)


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _looks_western(data: bytes) -> bool:
    return not _UNLIKE_WESTERN.search(data)


class _Transcoding(io.RawIOBase):
    def __init__(self, stream: BinaryIO, encoding: str) -> None:
        self._stream, self._decoder = stream, codecs.getincrementaldecoder(encoding)("lakemill-mark")
        self._ready, self._ended = memoryview(b""), False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready and not self._ended:
            block = self._stream.read(BUFFER_BYTES)
            self._ended = not block
            self._ready = memoryview(self._decoder.decode(block, self._ended).encode(errors="surrogateescape"))
        data, self._ready = self._ready[: len(buffer)], self._ready[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)
