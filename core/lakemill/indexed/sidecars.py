"""A token shard's small files, which outlive its `.bin`: each document's id and length."""

from collections.abc import Collection
from functools import cache

import numpy as np

from lakemill.errors import LakemillError
from lakemill.indexed.doc_ids import DamagedDocIds, from_hex, ids_file, read_doc_ids
from lakemill.indexed.format import Index, parse
from lakemill.storage.home import Home


class Sidecars:
    """Reads each file once, since versions share shards."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._files: dict[str, bytes] = {}
        self._ids = cache(lambda prefix: read_doc_ids(ids_file(home, prefix)))

    def index(self, prefix: str) -> Index:
        try:
            return parse(np.frombuffer(self.read(f"{prefix}.idx"), np.uint8))
        except ValueError as error:
            raise LakemillError(f"{prefix}.idx {error}. Run `lakemill repair`.") from None

    def count(self, prefix: str) -> int:
        """Count the ids that the shard's `.ids` file holds."""
        return len(self._ids(prefix))

    def doc_id(self, prefix: str, number: int) -> str:
        if number >= self.count(prefix):
            raise DamagedDocIds(f"{prefix}.ids is cut short, and lineage needs it. Run `lakemill repair`.")
        return self._ids(prefix)[number : number + 1].tobytes().hex()  # an element by itself loses trailing zero bytes

    def find(self, prefix: str, doc_ids: Collection[str]) -> np.ndarray:
        """Return the numbers of the shard's documents that have one of these ids."""
        # Comparing the first halves as integers is quick, and leaves few to compare whole.
        stored, wanted = (ids.view("<u8")[::2] for ids in (self._ids(prefix), from_hex(doc_ids)))
        likely = np.flatnonzero(np.isin(stored, wanted))
        return np.array([n for n in likely.tolist() if self.doc_id(prefix, n) in doc_ids], np.int64)

    def read(self, uri: str) -> bytes:
        if uri not in self._files:
            try:
                self._files[uri] = self._home.locate(uri).read_bytes()
            except FileNotFoundError:
                raise LakemillError(f"{uri} is missing, and lineage needs it. Run `lakemill repair`.") from None
        return self._files[uri]
