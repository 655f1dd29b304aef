"""Splitting a stream into numbered lines, in bounded memory."""

import io
from collections.abc import Iterator
from typing import BinaryIO

from lakemill_etl.readers.compression import BUFFER_BYTES
from lakemill_etl.readers.encoding import peek
from lakemill_etl.readers.rows import ByteRange


def ends_lines_with_cr(head: bytes) -> bool:
    return b"\n" not in head and b"\r" in head[:-1]


def numbered_lines(
    stream: BinaryIO, limit: int, byte_range: ByteRange | None = None
) -> Iterator[tuple[int, bytes | None]]:
    """Yield each line with its number. A line over `limit` bytes is None."""
    if byte_range is None and ends_lines_with_cr(peek(stream)):
        for number, text in enumerate(any_lines(stream, limit), 1):
            yield number, None if text is None else text.encode(errors="surrogateescape")
        return
    number, left = (byte_range.lines_before, byte_range.stop - byte_range.start) if byte_range else (0, float("inf"))
    if byte_range and byte_range.start:
        stream.seek(byte_range.start - 1)
        left -= _skip_line(stream) - 1  # that line belongs to the range before
    elif byte_range:
        left -= stream.tell()  # a byte order mark
    while left > 0 and (line := stream.readline(limit + 1)):
        number += 1
        left -= len(line)
        if len(line) <= limit:
            yield number, line
        else:
            left -= 0 if line.endswith(b"\n") else _skip_line(stream)
            yield number, None


def any_lines(stream: BinaryIO, limit: int) -> Iterator[str | None]:
    """Yield lines that end in LF, CRLF or CR, with their ends, and with invalid bytes escaped as surrogates."""
    text = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
    while line := text.readline(limit + 1):
        if len(line) <= limit:
            yield line
            continue
        while line and not line.endswith(("\n", "\r")):
            line = text.readline(BUFFER_BYTES)
        yield None


def _skip_line(stream: BinaryIO) -> int:
    skipped = 0
    while part := stream.readline(BUFFER_BYTES):
        skipped += len(part)
        if part.endswith(b"\n"):
            break
    return skipped
