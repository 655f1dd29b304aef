"""Finding the text and id fields in a record, whatever their letter case."""

import json
from collections.abc import Iterable
from typing import Any

from lakemill_etl.readers.rows import ParsedRow, ReadOptions, Reject, document, printable

ABSENT: Any = object()
DEFAULT_ID_FIELD = "id"
_NAMES_SHOWN = 20


def fold(name: str) -> str:
    return name.strip().casefold()


def matches(names: Iterable[str], field: str) -> list[int]:
    """Find the positions of the names that equal `field`: exactly if any do, else apart from case and spaces."""
    names = list(names)
    exact = [index for index, name in enumerate(names) if name == field]
    return exact or [index for index, name in enumerate(names) if fold(name) == fold(field)]


def lookup(record: dict[str, Any], field: str) -> Any:
    """Return the value of `field`, or ABSENT. `a.b` is a key of that name, or else `b` inside `a`."""
    if field in record:
        return record[field]
    wanted = fold(field)
    found = [value for name, value in record.items() if fold(name) == wanted]
    if found:
        return found[0] if len(found) == 1 else ABSENT
    outer, dot, inner = field.partition(".")
    if dot and isinstance(nested := lookup(record, outer), dict):
        return lookup(nested, inner)
    return ABSENT


def as_key(value: Any) -> str | None:
    if isinstance(value, bytes):
        try:
            return value.decode() or None
        except UnicodeDecodeError:
            return value.hex()
    if value is None or value is ABSENT or value == "":
        return None
    if isinstance(value, bool | list | dict):
        return json.dumps(value, default=str)
    return printable(str(value))


def from_record(position: int, record: Any, options: ReadOptions) -> ParsedRow:
    if not isinstance(record, dict):
        return Reject(position, "not_an_object", "the row is JSON, but not an object with fields")
    text = lookup(record, options.text_field)
    if text is ABSENT:
        return missing(position, _names(record), options)
    return document(position, text, as_key(lookup(record, options.id_field or DEFAULT_ID_FIELD)), options)


def missing(position: int, names: list[str], options: ReadOptions) -> Reject:
    shown = [printable(name[:60]) for name in names[:_NAMES_SHOWN]] + ["..."] * (len(names) > _NAMES_SHOWN)
    return Reject(position, "missing_field", f'no field "{options.text_field}" (found: {", ".join(shown) or "none"})')


def _names(record: dict[str, Any]) -> list[str]:
    names = []
    for name, value in record.items():
        names += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) and value else [name]
    return names
