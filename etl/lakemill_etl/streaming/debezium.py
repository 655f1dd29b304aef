"""Debezium's change events: the envelope around a table's row, and the placeholder for a column that did not change."""

import base64
import json
from typing import Any, NamedTuple

from lakemill_etl.readers import metadata
from lakemill_etl.readers.fields import lookup
from lakemill_etl.readers.rows import ReadOptions

PLACEHOLDER = b"__debezium_unavailable_value"  # Postgres and Oracle do not log a long value that an update leaves alone
_PLACEHOLDERS = (PLACEHOLDER.decode(), PLACEHOLDER, base64.b64encode(PLACEHOLDER).decode(), [PLACEHOLDER.decode()])
_OPERATIONS = ("c", "r", "u", "d", "t", "m")  # create, read in a snapshot, update, delete, truncate, message


class ChangeEvent(NamedTuple):
    operation: str
    before: Any
    after: Any


class StoredRow(NamedTuple):
    """What `raw` keeps of a row's columns."""

    utf8: bytes
    metadata: str | None
    field_sizes: str | None


def without_schema(value: Any) -> Any:
    """Take off the wrapper that Kafka Connect's JSON converter adds, to keys as to values, unless told not to."""
    return value["payload"] if isinstance(value, dict) and value.keys() - {"schema"} == {"payload"} else value


def change_event(value: Any) -> ChangeEvent | None:
    event = without_schema(value)
    if not isinstance(event, dict) or event.get("op") not in _OPERATIONS:
        return None
    is_event = "before" in event or "after" in event or isinstance(event.get("source"), dict)
    return ChangeEvent(event["op"], event.get("before"), event.get("after")) if is_event else None


def unavailable_fields(row: dict[str, Any], options: ReadOptions) -> list[str]:
    return [field for field in options.columns if lookup(row, field) in _PLACEHOLDERS]


def field_sizes(row: dict[str, Any], utf8: bytes, options: ReadOptions) -> str | None:
    """Note where each of several text fields begins in the joined text, and its size, for `stored_fields`."""
    if len(options.text_fields) == 1:
        return None
    places, end = {}, 0
    for field in options.text_fields:
        value = lookup(row, field)
        part = value.encode(errors="replace") if isinstance(value, str) else value
        if isinstance(part, bytes) and part.strip() and (start := utf8.find(part, end)) >= 0:
            places[field], end = (start, len(part)), start + len(part)
    return json.dumps(places)


def stored_fields(stored: StoredRow, options: ReadOptions) -> dict[str, Any]:
    """Recover the values of a stored row's text fields and metadata."""
    values = metadata.decoded(stored.metadata)
    if stored.field_sizes:
        places = json.loads(stored.field_sizes).items()
        return values | {field: stored.utf8[start : start + size].decode() for field, (start, size) in places}
    return values | {options.text_fields[0]: stored.utf8.decode()} if len(options.text_fields) == 1 else values
