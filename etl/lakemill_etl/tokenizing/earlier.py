"""Reusing the tokens in the last tokenization's shards, by key. A shard that has changed since is not used.

A document's key is its doc_id and then its text_id, or zeros if it has none: curation may rewrite a document's text.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from lakemill.indexed.doc_ids import DOC_ID, DamagedDocIds, read_doc_ids
from lakemill.indexed.format import MASK, parse
from lakemill.storage import Location
from lakemill.storage.artifacts import Record, Shard
from lakemill.storage.hashing import digest

SUFFIXES = (".bin", ".idx", ".ids")
TEXT_IDS = ".texts"  # the text_ids, beside a shard that has any
KEY = np.dtype("S32")


class WrittenShard(Record):
    shard: Shard
    id_range: tuple[str, str]
    sizes: list[int]  # the sizes of its .bin, .idx and .ids
    documents_id: str  # the digest of its .ids
    texts_id: str | None = None  # the digest of its .texts
    refused: int = 0  # conversations that the template did not take
    first_refused: str | None = None  # a doc_id


class Encodings(NamedTuple):
    """Some documents' keys, and for each the bytes of its tokens and, if they are conversations, of its mask."""

    keys: np.ndarray
    columns: list[pa.Array]


@dataclass(frozen=True)
class EarlierShard:
    written: WrittenShard
    tokens: Location
    keys: np.ndarray
    offsets: np.ndarray  # [documents + 1], in bytes
    mask: np.ndarray | None = None

    @classmethod
    def open(cls, written: WrittenShard, files: list[Location]) -> Self | None:
        """Open a shard, or return None if a file is gone or has changed, as after `gc` or `erase`."""
        try:
            index, doc_ids = files[1].read_bytes(), read_doc_ids(files[2])
            texts = files[0].at(written.shard.prefix + TEXT_IDS).read_bytes() if written.texts_id else None
            mask = files[0].at(written.shard.prefix + MASK).read_bytes() if written.shard.mask_id else None
            with files[0].open() as tokens:
                digests = [_digest(iter(lambda: tokens.read(1 << 20), b"")), bytes_digest(index)]
        except (FileNotFoundError, DamagedDocIds):
            return None
        if (digest(digests), bytes_digest(doc_ids.tobytes())) != (written.shard.content_id, written.documents_id):
            return None
        for data, expected in ((texts, written.texts_id), (mask, written.shard.mask_id)):
            if data is not None and bytes_digest(data) != expected:
                return None
        offsets = np.append(parse(np.frombuffer(index, np.uint8)).offsets, written.sizes[0])
        keys = joined(doc_ids.tobytes(), texts)
        return cls(written, files[0], keys, offsets, None if mask is None else np.frombuffer(mask, np.uint8))

    def between(self, lowest: bytes, highest: bytes) -> Encodings:
        """Read the documents whose keys are from `lowest` to `highest`."""
        first, last = np.searchsorted(self.keys, lowest), np.searchsorted(self.keys, highest, side="right")
        offsets = self.offsets[first : last + 1]
        with self.tokens.open() as tokens:
            tokens.seek(offsets[0])
            columns = [as_binary(tokens.read(offsets[-1] - offsets[0]), offsets - offsets[0])]
        if self.mask is not None:
            columns.append(as_binary(self.mask, offsets // (self.offsets[-1] // len(self.mask))))
        return Encodings(self.keys[first:last], columns)


def joined(doc_ids: bytes, text_ids: bytes | None) -> np.ndarray:
    """Make keys of ids that lie back to back."""
    halves = [
        np.frombuffer(ids, np.uint8).reshape(-1, DOC_ID.itemsize) for ids in (doc_ids, text_ids or bytes(len(doc_ids)))
    ]
    return np.hstack(halves).view(KEY).ravel()


def parted(keys: np.ndarray) -> tuple[bytes, bytes | None]:
    """Undo `joined`."""
    doc_ids, text_ids = np.hsplit(keys.view(np.uint8).reshape(-1, KEY.itemsize), 2)
    return doc_ids.tobytes(), text_ids.tobytes() if text_ids.any() else None


def as_binary(data: bytes | np.ndarray, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def bytes_digest(data: bytes) -> str:
    """Hash bytes as `file_digest` hashes a file that holds them."""
    return _digest([data])


def _digest(blocks: Iterable[bytes]) -> str:
    whole = hashlib.sha256()
    for block in blocks:
        whole.update(block)
    return whole.hexdigest()[:32]
