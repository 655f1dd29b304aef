"""The tables' columns. This is a stored format: columns may be added at the end, and nothing else may change."""

import pyarrow as pa


def _schema(**types: pa.DataType) -> pa.Schema:
    fields = enumerate(types.items(), 1)
    return pa.schema(pa.field(name, kind, metadata={"PARQUET:field_id": str(n)}) for n, (name, kind) in fields)


_STRING, _TEXT, _LONG = pa.string(), pa.large_string(), pa.int64()

SCHEMAS = {
    "raw": _schema(
        doc_id=_STRING,
        key=_STRING,
        origin=_STRING,
        text=_TEXT,
        source=_STRING,
        input=_STRING,  # a file's path within its source, or topic/partition
        position=_LONG,  # the line or row in that file, or the offset
        generation=_LONG,  # rows that arrive between the same two curations share one; lower was seen first
        update_key=_STRING,  # a later message with this key replaces the row
        timestamp=pa.timestamp("us", "UTC"),  # a Kafka message's time
        tombstone=pa.bool_(),
        metadata=_TEXT,  # a JSON object of the source's `metadata` fields
        field_sizes=_STRING,  # a change stream's row: how its text divides into the source's text fields
    ),
    "rejects": _schema(origin=_STRING, reason=_STRING, detail=_STRING, source=_STRING, input=_STRING, position=_LONG),
    "curated": _schema(
        doc_id=_STRING,
        key=_STRING,
        origin=_STRING,
        text=_TEXT,
        source=_STRING,
        split=_STRING,
        metadata=_TEXT,
        text_id=_STRING,  # a hash that changes with the text, where that depends on more than doc_id
        removed_bytes=_LONG,  # by boilerplate removal and `filters: fineweb`
        quality=pa.float64(),  # the quality filter's score
    ),
    "dropped": _schema(
        doc_id=_STRING,
        key=_STRING,
        origin=_STRING,
        reason=_STRING,
        source=_STRING,
        duplicate_of=_STRING,
        quality=pa.float64(),
    ),
}
# The columns that the files of the first release lack.
ADDED_COLUMNS = {
    "metadata": _STRING,
    "field_sizes": _STRING,
    "text_id": _STRING,
    "removed_bytes": _LONG,
    "quality": pa.float64(),
}
PARTITIONS = {"raw": ("source",), "rejects": ("source",), "curated": ("source", "split"), "dropped": ("source",)}
