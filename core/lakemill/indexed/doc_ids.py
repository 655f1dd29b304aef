"""A shard's `.ids` file: the `doc_id` of each of its documents, as 16 raw bytes, in the shard's order."""

from collections.abc import Iterable

import numpy as np

from lakemill.errors import LakemillError
from lakemill.storage import Location
from lakemill.storage.artifacts import Shard
from lakemill.storage.home import Home
from lakemill.storage.records import REPAIR

DOC_ID = np.dtype("S16")


class DamagedDocIds(LakemillError):
    """An `.ids` file is missing or cut short."""


def read_doc_ids(file: Location, documents: int | None = None) -> np.ndarray:
    """Read an `.ids` file, which must hold whole ids and, if `documents` is given, that many."""
    try:
        raw = file.read_bytes()
    except FileNotFoundError:
        raise DamagedDocIds(f"{file} is missing, so its shard's documents cannot be identified. {REPAIR}") from None
    count, rest = divmod(len(raw), DOC_ID.itemsize)
    if rest or documents not in (None, count):
        raise DamagedDocIds(f"{file} is cut short, so its shard's documents cannot be identified. {REPAIR}")
    return np.frombuffer(raw, DOC_ID)


def ids_file(home: Home, prefix: str) -> Location:
    return home.locate(f"{prefix}.ids")


def doc_ids_of(home: Home, shards: Iterable[Shard]) -> np.ndarray:
    """Read the ids of all the documents in some shards."""
    return np.concatenate([np.empty(0, DOC_ID), *(read_doc_ids(ids_file(home, shard.prefix)) for shard in shards)])


def from_hex(doc_ids: Iterable[str]) -> np.ndarray:
    """Convert ids as the tables spell them into ids as the shards store them."""
    return np.frombuffer(bytes.fromhex("".join(doc_ids)), DOC_ID)
