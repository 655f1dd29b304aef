"""Opening a file that may be compressed, cut short, or made to expand without end."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

from lakemill.storage import Location
from lakemill_etl.readers.rows import MEGABYTE, BadFile, ReadOptions

BUFFER_BYTES = 1 << 20
_FREE_EXPANSION = 100 * MEGABYTE  # up to here, any ratio is harmless
_SUSPICIOUS_RATIO = 25


def _zstd(file: BinaryIO) -> Any:
    import pyarrow as pa  # its decoder, unlike zstandard's, notices a stream that is cut short

    return pa.CompressedInputStream(file, "zstd")


_CODECS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd,
}


@contextmanager
def decompressed(file: Location, options: ReadOptions) -> Iterator[BinaryIO]:
    """Open a file's content, which is seekable unless compressed. The first bytes tell the codec, since names lie."""
    with file.open() as stored:
        head = stored.read(10)
        stored.seek(0)
        codec = next((codec for magic, codec in _CODECS.items() if re.match(magic, head)), None)
        if codec is None:
            yield stored
            return

        def look_ahead() -> None:
            with file.open() as again:
                probe, buffer = _Expanding(again, codec, options, None), bytearray(BUFFER_BYTES)
                while probe.readinto(buffer):
                    pass

        yield cast(BinaryIO, io.BufferedReader(_Expanding(stored, codec, options, look_ahead), BUFFER_BYTES))


class _Expanding(io.RawIOBase):
    """Decompresses a stream, and raises BadFile if it is cut short, is damaged or expands past the limit."""

    def __init__(
        self,
        stored: BinaryIO,
        codec: Callable[[BinaryIO], Any],
        options: ReadOptions,
        look_ahead: Callable[[], None] | None,
    ) -> None:
        self._stored, self._stream, self._options, self._look_ahead = stored, codec(stored), options, look_ahead
        self._produced = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # the disk failed, not the file
                raise
            if isinstance(error, EOFError) or "Truncated" in str(error):
                raise BadFile("incomplete", "the compressed data ends early; it is read once it is whole") from None
            raise BadFile("damaged", f"the compressed data is damaged ({error})") from None
        self._produced += len(data)
        self._check_expansion()
        buffer[: len(data)] = data
        return len(data)

    def _check_expansion(self) -> None:
        ratio, consumed = self._options.max_expansion, 0
        with suppress(ValueError):  # a decoder may close the file at its end
            consumed = self._stored.tell()
        if consumed and self._produced > max(ratio * consumed, _FREE_EXPANSION):
            raise BadFile("expands_too_much", f"it expands over {ratio} times; raise ingest.max_expansion")
        # Decompressing twice is far quicker than parsing millions of rows only to discard them.
        if self._look_ahead and self._produced > max(_SUSPICIOUS_RATIO * consumed, MEGABYTE):
            self._look_ahead()
            self._look_ahead = None
