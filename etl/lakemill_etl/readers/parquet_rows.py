"""Reading Parquet. Only the text and id columns are read, so no other column can fail a read."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakemill_etl.readers.fields import DEFAULT_ID_FIELD, as_key, matches, missing
from lakemill_etl.readers.rows import BadFile, ByteRange, ParsedRow, ReadOptions, Reject, document

_BATCH_ROWS = 64  # few, since a dictionary lets a small file repeat one huge value

ColumnPath = tuple[str, ...]  # a column, then the fields inside it


def read(stream: BinaryIO, options: ReadOptions, byte_range: ByteRange | None) -> Iterator[ParsedRow]:
    if not stream.seekable():
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            yield from read(copy, options, None)
        return
    file = _open(stream)
    text, key = find_columns(file.schema_arrow, options)
    first = 1
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if byte_range is None or byte_range.start <= group.column(0).data_page_offset < byte_range.stop:
            positions = range(first, first + group.num_rows)
            if text is None:
                yield from without_text(positions, file.schema_arrow, options)
            else:
                yield from _read_group(file, index, positions, text, key, options)
        first += group.num_rows


def find_columns(schema: pa.Schema, options: ReadOptions) -> tuple[ColumnPath | None, ColumnPath | None]:
    paths = list(_paths(schema, ()))
    names = [".".join(path) for path in paths]
    texts, keys = matches(names, options.text_field), matches(names, options.id_field or DEFAULT_ID_FIELD)
    return paths[texts[0]] if len(texts) == 1 else None, paths[keys[0]] if len(keys) == 1 else None


def without_text(positions: range, schema: pa.Schema, options: ReadOptions) -> Iterator[Reject]:
    reject = missing(0, [".".join(path) for path in _paths(schema, ())], options)
    return (reject._replace(position=position) for position in positions)


def batch_rows(
    batch: pa.RecordBatch, first: int, text: ColumnPath, key: ColumnPath | None, options: ReadOptions
) -> Iterator[ParsedRow]:
    keys = _keys(_column(batch, key)) if key else [None] * len(batch)
    column = _column(batch, text)
    if (values := _bytes(column)) is None:
        for position, present in enumerate(column.is_valid().to_pylist(), first):
            wrong_type = Reject(position, "not_a_string", f"the text is of type {column.type}")
            yield wrong_type if present else document(position, None, None, options)
        return
    for position, (value, name) in enumerate(zip(values, keys, strict=True), first):
        try:
            yield document(position, None if value is None else value.decode(), name, options)
        except UnicodeDecodeError:
            yield Reject(position, "undecodable", "the text is not valid UTF-8")


def _open(stream: BinaryIO) -> pq.ParquetFile:
    stream.seek(0)
    begins = stream.read(4)
    stream.seek(max(stream.seek(0, 2) - 4, 0))
    if b"PAR1".startswith(begins) and (stream.read(4) != b"PAR1" or stream.tell() < 12):
        raise BadFile("incomplete", "the Parquet footer is missing; the file is read once it is whole")
    try:
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        file.schema_arrow.names  # noqa: B018 (a damaged footer may fail only here)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise BadFile("damaged", f"not readable as Parquet ({_cause(error)})") from None
    return file


def _read_group(
    file: pq.ParquetFile, index: int, positions: range, text: ColumnPath, key: ColumnPath | None, options: ReadOptions
) -> Iterator[ParsedRow]:
    columns, done, cause = sorted({".".join(path) for path in (text, key) if path}), 0, "rows are missing"
    try:
        for batch in file.iter_batches(_BATCH_ROWS, row_groups=[index], columns=columns, use_threads=False):
            yield from list(batch_rows(batch, positions.start + done, text, key, options))
            done += len(batch)
    except (pa.ArrowException, OSError) as error:
        cause = _cause(error)
    for position in positions[done:]:
        yield Reject(position, "damaged", f"row group {index} is damaged ({cause})")


def _cause(error: Exception) -> str:
    if getattr(error, "errno", None):  # the disk failed, not the file
        raise error
    return str(error).partition("\n")[0][:200]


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
