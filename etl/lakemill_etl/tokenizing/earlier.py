"""The shards of the last tokenization, as a store of tokens by doc_id. Only what has not been touched since counts."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from lakemill.artifacts import Record, Shard
from lakemill.hashing import digest
from lakemill.indexed.format import parse
from lakemill.storage import Location

SUFFIXES = (".bin", ".idx", ".ids")
DOC_ID = np.dtype("S16")


class Written(Record):
    shard: Shard
    id_range: tuple[str, str]
    sizes: list[int]  # of its files
    documents_id: str  # the digest of its .ids


@dataclass(frozen=True)
class EarlierShard:
    written: Written
    tokens: Location
    doc_ids: np.ndarray
    offsets: np.ndarray  # [documents + 1], in bytes

    @classmethod
    def open(cls, written: Written, files: list[Location]) -> Self | None:
        """None if a file is gone or has changed, as after `gc` or `erase`."""
        try:
            index, doc_ids = files[1].read_bytes(), files[2].read_bytes()
            with files[0].open() as tokens:
                digests = [_digest(iter(lambda: tokens.read(1 << 20), b"")), bytes_digest(index)]
        except FileNotFoundError:
            return None
        if (digest(digests), bytes_digest(doc_ids)) != (written.shard.content_id, written.documents_id):
            return None
        offsets = np.append(parse(np.frombuffer(index, np.uint8)).offsets, written.sizes[0])
        return cls(written, files[0], np.frombuffer(doc_ids, DOC_ID), offsets)

    def between(self, lowest: bytes, highest: bytes) -> tuple[np.ndarray, pa.Array]:
        """The documents from one doc_id to another, and the bytes of each one's tokens."""
        first, last = np.searchsorted(self.doc_ids, lowest), np.searchsorted(self.doc_ids, highest, side="right")
        offsets = self.offsets[first : last + 1]
        with self.tokens.open() as tokens:
            tokens.seek(offsets[0])
            return self.doc_ids[first:last], as_binary(tokens.read(offsets[-1] - offsets[0]), offsets - offsets[0])


def as_binary(data: bytes | np.ndarray, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def bytes_digest(data: bytes) -> str:
    """As `file_digest` of a file that holds them."""
    return _digest([data])


def _digest(blocks: Iterable[bytes]) -> str:
    whole = hashlib.sha256()
    for block in blocks:
        whole.update(block)
    return whole.hexdigest()[:32]
