"""A curated dataset as later stages read it: each source and split is a run of documents in order of doc_id."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import pyarrow as pa

from lakemill.storage import Location
from lakemill_etl.tables.parts import read_part

ALL_IDS = ("0", "g")


@dataclass(frozen=True)
class Documents:
    """The documents of one source and split whose doc_id is at least `ids[0]` and below `ids[1]`."""

    source: str
    split: str
    text_bytes: int
    files: list[tuple[Location, tuple[str, str]]]  # each with its lowest and highest doc_id
    ids: tuple[str, str] = ALL_IDS

    def read(self) -> Iterator[pa.Table]:
        for file, _ in self.files:
            yield from read_part(file, ["doc_id", "text"], None if self.ids == ALL_IDS else self.ids)

    def divided(self, count: int) -> Iterator["Documents"]:
        """Equal ranges of doc_id, which depend on nothing but `count`."""
        bounds = [f"{(index << 32) // count:08x}" for index in range(count)] + [ALL_IDS[1]]
        first = 0
        for low, high in pairwise(bounds):
            while first < len(self.files) and self.files[first][1][1] < low:
                first += 1
            last = first
            while last < len(self.files) and self.files[last][1][0] < high:
                last += 1
            yield Documents(self.source, self.split, self.text_bytes // count, self.files[first:last], (low, high))
