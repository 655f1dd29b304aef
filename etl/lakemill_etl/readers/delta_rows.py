"""Reading one data file of a Delta table as the table's log describes it."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lakemill.storage import Location
from lakemill_etl.readers.arrow_rows import columns_to_read, from_batches
from lakemill_etl.readers.fields import matches
from lakemill_etl.readers.rows import BadFile, ByteRange, ParsedRow, ReadOptions

_BATCH_ROWS = 256


@dataclass(frozen=True)
class DeltaFile:
    location: Location
    size: int
    schema: pa.Schema  # the table's
    mapping: str  # how the table's columns are found in a file: none, name or id
    partition: Mapping[str, Any]  # the values of the columns that are in the log, and not in the file
    deleted: np.ndarray | None = None  # the positions, from 1, of the rows that its deletion vector removes


def fields_to_read(schema: pa.Schema, options: ReadOptions) -> list[pa.Field]:
    """Choose the table's columns that its rows are made from. It takes at least one to count them."""
    names = {path[0] for path in columns_to_read(schema, options)}
    return [field for field in schema if field.name in names] or [schema[0]]


def read(
    file: DeltaFile, options: ReadOptions, byte_range: ByteRange | None = None
) -> Generator[ParsedRow, None, None]:
    """Yield the live rows, each with its position in the file."""
    deleted = set() if file.deleted is None else set(file.deleted.tolist())
    with file.location.open() as stream:
        try:
            parquet = pq.ParquetFile(
                stream, buffer_size=1 << 20, page_checksum_verification=True, coerce_int96_timestamp_unit="us",
                pre_buffer=False,
            )  # fmt: skip
            first = 1
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                if byte_range is None or byte_range.start <= group.column(0).data_page_offset < byte_range.stop:
                    rows = from_batches(_batches(file, parquet, index, options), file.schema, options, first)
                    yield from (row for row in rows if row.position not in deleted)
                first += group.num_rows
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # the disk failed, not the file
                raise
            raise BadFile("damaged", str(error).partition("\n")[0][:200]) from None


def _batches(file: DeltaFile, parquet: pq.ParquetFile, group: int, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    fields = fields_to_read(file.schema, options)
    stored = {field.name: _stored_name(field, parquet.schema_arrow, file.mapping) for field in fields}
    columns = [name for name in stored.values() if name]
    for batch in parquet.iter_batches(_BATCH_ROWS, row_groups=[group], columns=columns, use_threads=False):
        arrays = {}
        for field in fields:
            if (name := stored[field.name]) and field.name not in file.partition:
                arrays[field.name] = _as_declared(batch.column(name), field.type, file.mapping)
            else:  # a partition column, or one that was added after the file was written
                arrays[field.name] = pa.repeat(pa.scalar(file.partition.get(field.name), field.type), len(batch))
        yield pa.record_batch(arrays)


def _stored_name(field: pa.Field, stored: Iterable[pa.Field], mapping: str) -> str | None:
    """Find the name that a column, or a field of a struct, has in a file."""
    notes = field.metadata or {}
    if mapping == "id" and (number := notes.get(b"delta.columnMapping.id")):
        return next((each.name for each in stored if (each.metadata or {}).get(b"PARQUET:field_id") == number), None)
    physical = notes.get(b"delta.columnMapping.physicalName", b"").decode() if mapping == "name" else None
    names = [each.name for each in stored]
    return next((names[index] for index in matches(names, physical or field.name)), None)


def _as_declared(array: pa.Array, kind: pa.DataType, mapping: str) -> pa.Array:
    """Give a stored array the names and types that the table has now."""
    if pa.types.is_struct(kind):
        names = [_stored_name(field, array.type, mapping) for field in kind]
        children = [
            _as_declared(array.field(name), field.type, mapping) if name else pa.nulls(len(array), field.type)
            for name, field in zip(names, kind, strict=True)
        ]
        return pa.StructArray.from_arrays(children, [field.name for field in kind], mask=array.is_null())
    if pa.types.is_map(kind):
        items = _as_declared(array.items, kind.item_type, mapping)
        return pa.MapArray.from_arrays(array.offsets, array.keys, items, mask=array.is_null())
    if pa.types.is_list(kind):
        array = array.cast(pa.list_(array.type.value_field))
        values = _as_declared(array.values, kind.value_type, mapping)
        return pa.ListArray.from_arrays(array.offsets, values, mask=array.is_null())
    return array.cast(kind, safe=False)
