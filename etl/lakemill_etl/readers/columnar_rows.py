"""Reading Parquet and ORC files, with Arrow. Only the columns that the source names are read."""

from collections.abc import Iterator

from pyarrow import orc

from lakemill_etl.readers import parquet_rows
from lakemill_etl.readers.arrow_rows import columns_to_read, from_batches
from lakemill_etl.readers.compression import parsing
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.rows import ParsedRow


def read_parquet(file: InputFile) -> Iterator[ParsedRow]:
    with file.seekable() as stream:
        yield from parquet_rows.read(stream, file.options, file.byte_range)


def read_orc(file: InputFile) -> Iterator[ParsedRow]:
    with file.seekable() as stream, parsing("ORC file"):
        table = orc.ORCFile(stream)
        schema = table.schema
        columns = sorted({path[0] for path in columns_to_read(schema, file.options)}) or schema.names[:1]
        stripes = (table.read_stripe(number, columns) for number in range(table.nstripes))
        yield from from_batches(stripes, schema, file.options)
