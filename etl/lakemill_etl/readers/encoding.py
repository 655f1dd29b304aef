"""Turning bytes into text. Valid UTF-8 is UTF-8, and Firefox's detector, chardetng, names any other encoding."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from chardetng_py import EncodingDetector
from w3lib.encoding import resolve_encoding

from lakemill_etl.readers.compression import BUFFER_BYTES, Stored, decompressed
from lakemill_etl.readers.rows import ReadOptions

_BAD_BYTE = "\udcff"  # becomes 0xFF, which is never valid UTF-8, so the damage stays within its row
codecs.register_error("lakemill-mark", lambda error: (_BAD_BYTE, cast(UnicodeDecodeError, error).end))

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # what `json.detect_encoding` calls text with a byte order mark
_WESTERN = b"fr"  # as a top-level domain, which settles the detector's close calls for Windows-1252
_SAMPLE_BYTES = 1 << 18
_ROWS_THAT_HIDE_ONE = 50


def peek(stream: BinaryIO) -> bytes:
    """Return a stream's next bytes, without consuming them."""
    if not stream.seekable():
        return cast(io.BufferedReader, stream).peek(BUFFER_BYTES)
    start, head = stream.tell(), stream.read(1 << 16)
    stream.seek(start)
    return head


def stated_encoding(head: bytes, options: ReadOptions) -> str | None:
    """Name the encoding that a byte order mark, the source's setting, or the zero bytes of UTF-16 state."""
    found = json.detect_encoding(head)
    if options.encoding == "auto" or found in _MARKED:
        return None if found == "utf-8" else found
    name = codecs.lookup(options.encoding).name
    return f"{name}-le" if name in ("utf-16", "utf-32") else name


@contextmanager
def as_utf8(file: Stored, options: ReadOptions) -> Iterator[BinaryIO]:
    """Open a file's content, converted to UTF-8 if another encoding is stated."""
    with decompressed(file, options) as stream:
        head = peek(stream)
        encoding = stated_encoding(head, options)
        if encoding not in (None, "utf-8", "utf-8-sig"):
            yield cast(BinaryIO, io.BufferedReader(_Transcoding(stream, str(encoding)), BUFFER_BYTES))
            return
        if head.startswith(codecs.BOM_UTF8):
            stream.read(len(codecs.BOM_UTF8))
        yield stream


def guess_encoding(rows: Iterable[bytes]) -> str | None:
    """Name the encoding of rows that are not all valid UTF-8, or return None if they are UTF-8 with damage."""
    sample, size, count = [], 0, 0
    for row in rows:
        count += 1
        if not row.isascii():
            sample.append(row)
            size += len(row)
        if size > _SAMPLE_BYTES and count >= _ROWS_THAT_HIDE_ONE:
            break
    data = b"".join(sample)
    # A detector names some code page for any bytes, so it is not asked about one odd row, or about stray bytes.
    if (len(sample) == 1 and count >= _ROWS_THAT_HIDE_ONE) or _is_mostly_utf8(data):
        return None
    detector = EncodingDetector()
    detector.feed(data, last=False)
    return detector.guess(tld=_WESTERN, allow_utf8=False)


def decoded(data: bytes, encoding: str | None) -> str | None:
    """Decode bytes strictly, taking the encoding's name as browsers do: gb2312 means GBK, and latin1 Windows-1252."""
    try:
        return data.decode(resolve_encoding(encoding) or encoding) if encoding else None
    except (ValueError, LookupError):
        return None


def _is_mostly_utf8(data: bytes) -> bool:
    text = data.replace(b"\xff", b"").decode(errors="replace")  # 0xFF is what erased storage reads as
    return 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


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
