"""Cutting a stream of JSON into its records without parsing it, so that one bad record spares the others."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from lakemill_etl.readers.compression import BUFFER_BYTES
from lakemill_etl.readers.encoding import peek
from lakemill_etl.readers.rows import BadFile

# A string also ends at a line break, which JSON forbids there: a lost quote then costs one record.
_STRING = rb'(?:[^"\\\n]++|\\.)*+'
_TOKEN = re.compile(rb'"' + _STRING + rb'(?P<closed>["\n])?|[\[\]{},]', re.S)


def top_level_values(stream: BinaryIO, limit: int) -> Iterator[tuple[int, bytes | None]]:
    """Yield an array's elements, or a run of objects, each with its number from 1. One over `limit` bytes is None."""
    in_array = peek(stream).lstrip().startswith(b"[")
    level, depth, number = int(in_array), 0, 0
    parts: list[bytes] = []
    size = 0
    for before, mark in _marks(stream):
        size += len(before) + len(mark)
        parts = parts if size <= limit else []
        depth += (mark in (b"[", b"{")) - (mark in (b"]", b"}"))
        opens_array = in_array and mark == b"[" and depth == level
        ends_element = (mark == b"," and depth == level) or depth < level
        ends_object = not in_array and mark == b"}" and depth == level
        parts += [before] if opens_array or (ends_element and mark) else [before, mark]
        if mark and (ends_element or ends_object):
            value = b"".join(parts) if size <= limit else None
            if value is None or value.strip():
                number += 1
                yield number, value
            parts, size, depth = [], 0, max(depth, 0)
    if depth > 0:
        raise BadFile("incomplete", "the JSON ends before its last bracket; it is read once it is whole")
    if size > limit or b"".join(parts).strip():
        yield number + 1, b"".join(parts) if size <= limit else None


def _marks(stream: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Cut the stream at each bracket or comma outside a string: yield the bytes before it, and that mark if any."""
    resume = b""  # put before a block, it restores the scanner's state: inside a string, perhaps after a backslash
    while block := stream.read(BUFFER_BYTES):
        data, start, resume = resume + block, len(resume), b""
        for token in _TOKEN.finditer(data):
            if data[token.start()] != ord('"'):
                yield data[start : token.start()], token[0]
                start = token.end()
            elif not token["closed"]:
                resume = b'"' + data[token.end() :]
        yield data[start:], b""
