"""A curated dataset as later stages read it: each source and split is a run of documents in order of doc_id."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import pyarrow as pa

from lakemill.storage import Location
from lakemill_etl.tables.parts import read_part

ALL_IDS = ("0", "g")

CuratedFile = tuple[Location, tuple[str, str]]  # with its lowest and highest doc_id


@dataclass(frozen=True)
class CuratedSlice:
    """The documents of one source and split whose doc_id is at least `ids[0]` and below `ids[1]`."""

    source: str
    split: str
    text_bytes: int
    files: list[CuratedFile]  # by their lowest doc_id; a later curation's files overlap an earlier one's
    ids: tuple[str, str] = ALL_IDS
    is_chat: bool = False  # the texts are transcripts

    def read(self) -> Iterator[pa.Table]:
        for group in self.file_groups():
            if tables := [rows for file, _ in group for rows in self.rows_of(file, "doc_id", "text")]:
                yield from tables if len(group) == 1 else [pa.concat_tables(tables).sort_by("doc_id")]

    def rows_of(self, file: Location, *columns: str) -> Iterator[pa.Table]:
        return read_part(file, list(columns), None if self.ids == ALL_IDS else self.ids)

    def file_groups(self) -> Iterator[list[CuratedFile]]:
        """Group the files so that no two groups' ranges of doc_id overlap. One group fits in memory."""
        group: list[CuratedFile] = []
        for file in self.files:
            if group and all(file[1][0] > high for _, (_, high) in group):
                yield group
                group = []
            group.append(file)
        if group:
            yield group

    def divided(self, count: int) -> Iterator["CuratedSlice"]:
        """Cut this slice into equal ranges of doc_id, whose bounds depend on nothing but `count`."""
        bounds = [f"{(index << 32) // count:08x}" for index in range(count)] + [ALL_IDS[1]]
        for low, high in pairwise(bounds):
            files = [file for file in self.files if file[1][0] < high and file[1][1] >= low]
            yield replace(self, text_bytes=self.text_bytes // count, files=files, ids=(low, high))
