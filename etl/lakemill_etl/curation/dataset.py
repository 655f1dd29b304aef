"""A curated dataset as later stages read it: each source and split is a run of documents in order of doc_id."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import pyarrow as pa

from lakemill.storage import Location
from lakemill_etl.tables.parts import read_part

ALL_IDS = ("0", "g")

File = tuple[Location, tuple[str, str]]  # with its lowest and highest doc_id


@dataclass(frozen=True)
class Documents:
    """The documents of one source and split whose doc_id is at least `ids[0]` and below `ids[1]`."""

    source: str
    split: str
    text_bytes: int
    files: list[File]  # by their lowest doc_id; a later curation's files overlap an earlier one's
    ids: tuple[str, str] = ALL_IDS

    def read(self) -> Iterator[pa.Table]:
        for stretch in self.stretches():
            if tables := [rows for file, _ in stretch for rows in self.rows_of(file, "doc_id", "text")]:
                yield from tables if len(stretch) == 1 else [pa.concat_tables(tables).sort_by("doc_id")]

    def rows_of(self, file: Location, *columns: str) -> Iterator[pa.Table]:
        return read_part(file, list(columns), None if self.ids == ALL_IDS else self.ids)

    def stretches(self) -> Iterator[list[File]]:
        """The files in groups that do not overlap each other. One group fits in memory."""
        group: list[File] = []
        for file in self.files:
            if group and all(file[1][0] > high for _, (_, high) in group):
                yield group
                group = []
            group.append(file)
        if group:
            yield group

    def divided(self, count: int) -> Iterator["Documents"]:
        """Equal ranges of doc_id, which depend on nothing but `count`."""
        bounds = [f"{(index << 32) // count:08x}" for index in range(count)] + [ALL_IDS[1]]
        for low, high in pairwise(bounds):
            files = [file for file in self.files if file[1][0] < high and file[1][1] >= low]
            yield replace(self, text_bytes=self.text_bytes // count, files=files, ids=(low, high))
