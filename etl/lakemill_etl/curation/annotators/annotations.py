"""The annotators' columns for the rows of one file of `raw`. Each annotator has a cache file of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakemill.errors import LakemillError
from lakemill.storage import Location
from lakemill_etl.curation.annotators.annotator import Annotator, Batch, Conversations
from lakemill_etl.curation.cuts import apply_cuts

_BATCH_BYTES = 1 << 18  # so that a batch's arrays stay in the processor's cache
_EXAMINED_IDS = b"examined-ids"
_ASKED = "asked"  # where not all rows were annotated: what each was asked with, and zero if it was not


def cache_name(annotator: Annotator, *, after_cuts: bool = False) -> str:
    return annotator.content_id + "-cut" * after_cuts


@dataclass(frozen=True)
class FileCache:
    """The cache files of one file of `raw`. One that is lost or damaged costs only time."""

    prefix: Location
    rows_id: str  # a hash of the file's doc_ids

    def read(self, name: str) -> pa.Table | None:
        with suppress(OSError, LakemillError, pa.ArrowException):
            data = pa.BufferReader(self._file(name).read_bytes())
            stored = pq.ParquetFile(data, pre_buffer=False, page_checksum_verification=True)
            if (stored.schema_arrow.metadata or {}).get(_EXAMINED_IDS) == self.rows_id.encode():
                return stored.read(use_threads=False).replace_schema_metadata()
        return None

    def write(self, name: str, columns: pa.Table) -> None:
        sink, labelled = pa.BufferOutputStream(), columns.replace_schema_metadata({_EXAMINED_IDS: self.rows_id})
        plain = {"use_dictionary": False, "write_statistics": False, "compression": "none"}  # most of it is hashes
        pq.write_table(labelled, sink, write_page_checksum=True, **plain)
        with suppress(FileNotFoundError):  # the cache may be deleted at any moment
            self._file(name).write_bytes(sink.getvalue().to_pybytes())

    def _file(self, name: str) -> Location:
        return self.prefix.at(f"{self.prefix.uri}-{name}.parquet")


@dataclass(frozen=True)
class Annotations:
    read: Callable[[list[str]], Iterator[pa.Table]]  # yields these columns of the rows, in order
    count: int
    cache: FileCache | None = None
    is_chat: bool = False  # the texts are transcripts

    def of_all(self, annotators: Sequence[Annotator]) -> list[pa.Table]:
        """Give each annotator's columns. The text is read at most once, for those that are not cached."""
        found = [self._cached(cache_name(each)) for each in annotators]
        missing = [number for number, columns in enumerate(found) if columns is None]
        fresh = self._annotated([annotators[number] for number in missing], np.ones(self.count, bool), None)
        for number, columns in zip(missing, fresh, strict=True):
            found[number] = self._kept(cache_name(annotators[number]), columns)
        return found

    def of_some(
        self, annotators: Sequence[Annotator], keys: np.ndarray, cuts: pa.Array | pa.ChunkedArray | None = None
    ) -> list[pa.Table]:
        """Annotate the rows whose key is not zero, after any `cuts`. The others are null. At least one must be asked.

        A row is annotated again only if its key differs from the one that it was last asked with.
        """
        names = [cache_name(each, after_cuts=cuts is not None) for each in annotators]
        found, asked = list(map(self._cached, names)), keys != 0
        stale = [asked if each is None else asked & (each[_ASKED].to_numpy() != keys) for each in found]
        behind, rows = [number for number, mask in enumerate(stale) if mask.any()], np.any(stale, axis=0)
        for number, fresh in zip(behind, self._annotated([annotators[n] for n in behind], rows, cuts), strict=True):
            fresh = fresh.append_column(_ASKED, pa.array(keys[rows], pa.uint64()))
            found[number] = self._kept(names[number], _updated(found[number], fresh, rows))
        chosen = pa.array(np.arange(self.count), mask=~asked)
        return [each.drop_columns(_ASKED).take(chosen) for each in found if each is not None]

    def _annotated(
        self, annotators: Sequence[Annotator], wanted: np.ndarray, cuts: pa.Array | pa.ChunkedArray | None
    ) -> list[pa.Table]:
        if not annotators:
            return []
        pieces: list[list[pa.Table]] = [[] for _ in annotators]
        names, start = ["text", *["metadata"] * any(each.reads_metadata for each in annotators)], 0
        for rows in self.read(names):
            chosen = np.flatnonzero(wanted[start : start + len(rows)])
            some = rows if len(chosen) == len(rows) else rows.take(chosen)
            if cuts is not None:
                texts = apply_cuts(some["text"], cuts.take(chosen + start))
                some = some.set_column(some.schema.get_field_index("text"), "text", texts)
            for batch in _batches(some):
                chat = Conversations(batch) if self.is_chat else None
                for annotator, its in zip(annotators, pieces, strict=True):
                    its.append(pa.table(annotator.annotate_conversations(chat) if chat else annotator.annotate(batch)))
            start += len(rows)
        return [pa.concat_tables(its).combine_chunks() for its in pieces]

    def _cached(self, name: str) -> pa.Table | None:
        return self.cache.read(name) if self.cache else None

    def _kept(self, name: str, columns: pa.Table) -> pa.Table:
        if self.cache:
            self.cache.write(name, columns)
        return columns


def _batches(rows: pa.Table) -> Iterator[Batch]:
    for chunk in rows.to_batches():
        sizes = pc.binary_length(chunk["text"]).fill_null(0).to_numpy()
        batch = np.cumsum(sizes, dtype=np.int64) // _BATCH_BYTES
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(batch)) + 1), len(chunk)]) if len(chunk) else ():
            part = chunk[start:stop]
            yield Batch(part["text"], part["metadata"] if "metadata" in part.column_names else None)


def _updated(stored: pa.Table | None, fresh: pa.Table, rows: np.ndarray) -> pa.Table:
    """Put `fresh` in the places that the mask `rows` marks."""
    numbers = np.cumsum(rows) - 1
    if stored is None:
        columns = fresh.take(pa.array(numbers, mask=~rows))
        return columns.drop_columns(_ASKED).append_column(_ASKED, columns[_ASKED].fill_null(0))
    return pa.concat_tables([stored, fresh]).take(np.where(rows, len(stored) + numbers, np.arange(len(stored))))
