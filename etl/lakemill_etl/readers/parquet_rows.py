"""Reading Parquet. Only the columns that the source names are read, so no other column can fail a read."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from lakemill_etl.readers.arrow_rows import columns_to_read, from_batches
from lakemill_etl.readers.rows import BadFile, ByteRange, ParsedRow, ReadOptions, Reject

_BATCH_ROWS = 64  # few, since a dictionary lets a small file repeat one huge value


def read(stream: BinaryIO, options: ReadOptions, byte_range: ByteRange | None) -> Iterator[ParsedRow]:
    file = _open(stream)
    first = 1
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if byte_range is None or byte_range.start <= group.column(0).data_page_offset < byte_range.stop:
            yield from _read_group(file, index, range(first, first + group.num_rows), options)
        first += group.num_rows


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


def _read_group(file: pq.ParquetFile, index: int, positions: range, options: ReadOptions) -> Iterator[ParsedRow]:
    schema, done, cause = file.schema_arrow, 0, "rows are missing"
    columns = [".".join(path) for path in columns_to_read(schema, options)]
    try:
        batches = file.iter_batches(_BATCH_ROWS, row_groups=[index], columns=columns, use_threads=False)
        for row in from_batches(batches, schema, options, positions.start):
            yield row
            done += 1
    except (pa.ArrowException, OSError) as error:
        cause = _cause(error)
    for position in positions[done:]:
        yield Reject(position, "damaged", f"row group {index} is damaged ({cause})")


def _cause(error: Exception) -> str:
    if getattr(error, "errno", None):  # the disk failed, not the file
        raise error
    return str(error).partition("\n")[0][:200]
