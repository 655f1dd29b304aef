"""Turning Arrow record batches into rows, for Parquet, ORC, Iceberg and Delta alike."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lakemill_etl.readers.fields import DEFAULT_ID_FIELD, as_key, from_record, matches, wanted_columns
from lakemill_etl.readers.rows import ParsedDocument, ParsedRow, ReadOptions, Reject, document

_RECORDS_AT_ONCE = 1024

ColumnPath = tuple[str, ...]  # a column, then the fields inside it


def columns_to_read(schema: pa.Schema, options: ReadOptions) -> list[ColumnPath]:
    """Name the columns that `from_batches` needs. A reader that cannot pick nested fields takes each path's first."""
    text, key = _text_and_key(schema, options)
    if text:
        return sorted({path for path in (text, key) if path})
    return [(name,) for name in wanted_columns(options, schema.names)]


def from_batches(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, options: ReadOptions, first: int = 1
) -> Iterator[ParsedRow]:
    """Yield a row for each of the batches' rows, numbered from `first`. `schema` has the unread columns too."""
    text, key = _text_and_key(schema, options)
    names, wanted = [".".join(path) for path in _paths(schema, ())], wanted_columns(options, schema.names)
    for whole in batches:
        for start in range(0, len(whole), _RECORDS_AT_ONCE):
            batch = whole.slice(start, _RECORDS_AT_ONCE)
            keys: list[str | None] = _keys(_column(batch, key)) if key else [None] * len(batch)
            if text:
                yield from _documents(_column(batch, text), keys, first, options)
            else:
                yield from _records(batch, wanted, keys, first, names, options)
            first += len(batch)


def _text_and_key(schema: pa.Schema, options: ReadOptions) -> tuple[ColumnPath | None, ColumnPath | None]:
    """Find the two columns. There is no text column unless it is all that the rows need."""
    paths = list(_paths(schema, ()))
    names = [".".join(path) for path in paths]
    texts, keys = matches(names, options.text_fields[0]), matches(names, options.id_field or DEFAULT_ID_FIELD)
    is_plain = options.is_plain and len(texts) == 1 and (keys or not options.id_field)
    return paths[texts[0]] if is_plain else None, paths[keys[0]] if len(keys) == 1 else None


def _documents(column: pa.Array, keys: list[str | None], first: int, options: ReadOptions) -> Iterator[ParsedRow]:
    if (values := _bytes(column)) is None:
        for position, present in enumerate(column.is_valid().to_pylist(), first):
            wrong_type = Reject(position, "not_a_string", f"the text is of type {column.type}")
            yield wrong_type if present else document(position, None, None, options)
        return
    for position, (value, key) in enumerate(zip(values, keys, strict=True), first):
        yield document(position, value, key, options)


def _records(
    batch: pa.RecordBatch, wanted: list[str], keys: list[str | None], first: int, names: list[str], options: ReadOptions
) -> Iterator[ParsedRow]:
    columns = {name: _values(_column(batch, (name,))) for name in wanted}
    for index, key in enumerate(keys):
        record = {name: values[index] for name, values in columns.items()}
        if unreadable := next((name for name, value in record.items() if isinstance(value, Exception)), None):
            yield Reject(first + index, "undecodable", f'column "{unreadable}" holds bad UTF-8 or an impossible date')
            continue
        row = from_record(first + index, record, options, names)
        yield row._replace(key=key) if key and isinstance(row, ParsedDocument) else row


def _values(column: pa.Array) -> list[Any]:
    """Convert a column to Python. A value that cannot be converted becomes the error."""
    if pa.types.is_timestamp(column.type) and column.type.unit == "ns":
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    elif pa.types.is_float32(column.type):  # by way of text, so that 0.1 stays 0.1
        column = column.cast(pa.string()).cast(pa.float64())
    try:
        return column.to_pylist(maps_as_pydicts="lossy")
    except (ValueError, OverflowError) as error:
        return [error] if len(column) == 1 else [_values(column.slice(index, 1))[0] for index in range(len(column))]


def _paths(fields: Any, parent: ColumnPath) -> Iterator[ColumnPath]:
    for field in fields:
        yield (*parent, field.name)
        if pa.types.is_struct(field.type):
            yield from _paths(field.type, (*parent, field.name))


def _column(batch: pa.RecordBatch, path: ColumnPath) -> pa.Array:
    column = batch.column(path[0])
    for name in path[1:]:
        column = pc.struct_field(column, [name])
    if isinstance(column, pa.ExtensionArray) and column.type != pa.uuid():
        return column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _bytes(column: pa.Array) -> list[bytes | None] | None:
    """Return a string or binary column's values undecoded, since writers do not all check their UTF-8."""
    if str(column.type).removeprefix("large_").removesuffix("_view") not in ("string", "binary"):
        return None
    return column.cast(pa.large_binary()).to_pylist()


def _keys(column: pa.Array) -> list[str | None]:
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.string())
    return [as_key(value) for value in _bytes(column) or column.to_pylist()]
