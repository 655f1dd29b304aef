"""Writing and reading a table's Parquet files. This needs no catalog, so executors can do it."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from types import TracebackType
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakemill.storage import Location, fencing
from lakemill.storage.records import DamagedFile
from lakemill_etl.tables.schemas import ADDED_COLUMNS

ROW_GROUP_BYTES = 8 << 20
_REPETITIVE = ["source", "split", "input", "reason", "detail", "generation"]


@dataclass(frozen=True)
class PartFile:
    """One Parquet file of a table."""

    uri: str
    partition: tuple[str, ...]  # the source, and for `curated` the split
    rows: int
    size: int
    id_range: tuple[str, str] | None = None  # its lowest and highest doc_id


class PartWriter:
    """Writes one file under a new name. After the block, `parts` lists it, unless it would have had no rows."""

    def __init__(self, folder: Location, schema: pa.Schema, partition: tuple[str, ...]) -> None:
        # A folder to itself, because `writing` flushes all that a folder holds.
        self._folder, self._schema, self._partition = folder / uuid.uuid4().hex, schema, partition
        self._name, self._stack = f"{'-'.join(partition)}.parquet", ExitStack()
        self._writer: pq.ParquetWriter | None = None
        self._rows = 0
        self._ids: list[str] = []
        self.parts: list[PartFile] = []

    def write(self, table: pa.Table) -> None:
        if not len(table):
            return
        table = with_newer(table, self._schema.names).select(self._schema.names).cast(self._schema)
        if self._writer is None:
            self._path = self._stack.enter_context(self._folder.writing()) / self._name
            self._writer = pq.ParquetWriter(
                self._path,
                self._schema,
                compression="zstd",
                use_dictionary=_REPETITIVE,
                # Statistics of other columns would copy users' text into footers.
                write_statistics=["doc_id", "source", "split", "position", "generation"],
                write_page_checksum=True,
                store_schema=False,
            )
        self._writer.write_table(table, max(1, len(table) // max(1, table.nbytes // ROW_GROUP_BYTES)))
        self._rows += len(table)
        if "doc_id" in self._schema.names:
            self._ids += pc.min_max(table["doc_id"]).as_py().values()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, tb: TracebackType | None) -> None:
        if self._writer is not None:
            self._writer.close()
            ids = (min(self._ids), max(self._ids)) if self._ids else None
            uri = (self._folder / self._name).uri
            self.parts = [PartFile(uri, self._partition, self._rows, self._path.stat().st_size, ids)]
        self._stack.__exit__(kind, error, tb)
        try:
            fencing.check()
        except fencing.LeaseLost:  # the successor may have been an erasure, of text that is in this file
            with fencing.unfenced():
                self._folder.delete()
            raise


def with_newer(rows: pa.Table, wanted: list[str]) -> pa.Table:
    """Add, as null, the wanted columns that a file from before their time lacks."""
    for name, kind in ADDED_COLUMNS.items():
        if name in wanted and name not in rows.column_names:
            rows = rows.append_column(name, pa.nulls(len(rows), kind))
    return rows


def write_part(folder: Location, table: pa.Table, schema: pa.Schema, partition: tuple[str, ...]) -> list[PartFile]:
    with PartWriter(folder, schema, partition) as writer:
        writer.write(table)
    return writer.parts


def describe_part(file: Location, partition: tuple[str, ...]) -> PartFile:
    """Describe a file of `raw` that is already written."""
    ids = pa.concat_tables(read_part(file, ["doc_id"]))["doc_id"]
    bounds = pc.min_max(ids).as_py()
    return PartFile(file.uri, partition, len(ids), next(file.walk()).size, (bounds["min"], bounds["max"]))


def read_part(
    file: Location, columns: list[str] | None = None, ids: tuple[str, str] | None = None
) -> Iterator[pa.Table]:
    """Yield a file's row groups. With `ids`, keep only the doc_ids that are in that half-open range.

    One of `columns` that is newer than the file is null.
    """
    try:
        with file.open() as stream:
            # Arrow's threads stay out of it: one that still holds Python's bytes at exit aborts the process.
            parquet = pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
            for index in range(parquet.num_row_groups):
                bounds = parquet.metadata.row_group(index).column(0).statistics
                if ids and bounds and (bounds.max < ids[0] or bounds.min >= ids[1]):
                    continue
                table = with_newer(parquet.read_row_group(index, columns, use_threads=False), columns or [])
                if ids:
                    table = table.filter(
                        pc.and_(pc.greater_equal(table["doc_id"], ids[0]), pc.less(table["doc_id"], ids[1]))
                    )
                yield table
    except (OSError, pa.ArrowException) as error:
        raise DamagedFile(
            f"The table file {file} is missing or damaged ({error}). Every Spark worker must see home at the same "
            "path. If they do, run `lakemill repair --deep`."
        ) from error


def gathered(pieces: Iterable[pa.Table], target_bytes: int) -> Iterator[pa.Table]:
    """Join small tables into ones of at least `target_bytes`."""
    pending: list[pa.Table] = []
    size = 0
    for rows in pieces:
        pending.append(rows)
        if (size := size + rows.nbytes) >= target_bytes:
            yield pa.concat_tables(pending)
            pending, size = [], 0
    if pending:
        yield pa.concat_tables(pending)


def below(rows: pa.Table, ends: Mapping[str, int]) -> pa.Table:
    """Keep the rows whose position is below their input's offset in `ends`."""
    inputs, offsets = pa.array(list(ends), pa.string()), pa.array(list(ends.values()), pa.int64())
    return rows.filter(pc.less(rows["position"], offsets.take(pc.index_in(rows["input"], inputs))))


def text_bytes(table: pa.Table) -> int:
    return pc.sum(pc.binary_length(table["text"])).as_py() or 0
