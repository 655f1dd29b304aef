"""Reading Avro container files, with fastavro."""

from collections.abc import Iterator

import fastavro

from lakemill_etl.readers.compression import decompressed, parsing
from lakemill_etl.readers.fields import from_record
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.rows import ParsedRow


def read(file: InputFile) -> Iterator[ParsedRow]:
    with decompressed(file.stored, file.options) as stream, parsing("Avro file"):
        # Bad UTF-8 stays in its value, where it costs one row.
        for position, record in enumerate(fastavro.reader(stream, handle_unicode_errors="surrogateescape"), 1):
            yield from_record(position, record, file.options)
