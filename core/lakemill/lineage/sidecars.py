"""A token shard's small files, which outlive its `.bin`: each document's id and length."""

from collections.abc import Collection

import numpy as np

from lakemill.errors import LakemillError
from lakemill.home import Home
from lakemill.indexed.format import Index, parse


class Sidecars:
    """Reads each file once, since versions share shards."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._files: dict[str, bytes] = {}

    def index(self, prefix: str) -> Index:
        try:
            return parse(np.frombuffer(self.read(f"{prefix}.idx"), np.uint8))
        except ValueError as error:
            raise LakemillError(f"{prefix}.idx {error}. Restore it from a backup.") from None

    def doc_id(self, prefix: str, number: int) -> str:
        return self.read(f"{prefix}.ids")[16 * number : 16 * number + 16].hex()

    def find(self, prefix: str, doc_ids: Collection[str]) -> np.ndarray:
        """The numbers of the shard's documents that have one of these ids."""
        raw = self.read(f"{prefix}.ids")
        wanted = np.frombuffer(bytes.fromhex("".join(doc_ids)), "<u8")[::2]
        likely = np.flatnonzero(np.isin(np.frombuffer(raw, "<u8", len(raw) // 8)[::2], wanted))
        return np.array([n for n in likely.tolist() if self.doc_id(prefix, n) in doc_ids], np.int64)

    def read(self, uri: str) -> bytes:
        if uri not in self._files:
            try:
                self._files[uri] = self._home.locate(uri).read_bytes()
            except FileNotFoundError:
                raise LakemillError(f"{uri} is missing, and lineage needs it. Restore it from a backup.") from None
        return self._files[uri]
