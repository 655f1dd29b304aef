"""Making a row of a record: finding its text, key and metadata, whatever their letter case, and applying `where`."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

from lakemill.chat.transcript import as_transcript
from lakemill_etl.readers import metadata
from lakemill_etl.readers.comparing import Number, Unclear
from lakemill_etl.readers.conversations import SHAPES, NoConversation
from lakemill_etl.readers.rows import (
    Lacking,
    NotMatching,
    ParsedDocument,
    ParsedRow,
    ReadOptions,
    Reject,
    document,
    printable,
    too_deep,
    too_large,
)

ABSENT: Any = object()
DEFAULT_ID_FIELD = "id"
_NAMES_SHOWN = 20
_BRACKETED_POSITION = re.compile(r"\[(-?\d+)\]")
_POSITION = re.compile(r"-?\d{1,9}")


def fold(name: str) -> str:
    return name.strip().casefold()


def matches(names: Iterable[str], field: str) -> list[int]:
    """Find the positions of the names that equal `field`: exactly if any do, else apart from case and spaces."""
    names = list(names)
    exact = [index for index, name in enumerate(names) if name == field]
    return exact or [index for index, name in enumerate(names) if fold(name) == fold(field)]


def lookup(record: Mapping[str, Any], field: str) -> Any:
    """Return the value of `field`, or ABSENT. `a.b` is a key of that name, or else `b` inside `a`.

    `a[0]`, or `a.0`, is the first item of the list `a`, and `a[-1]` its last.
    """
    if field in record:
        return record[field]
    wanted = fold(field)
    found = [value for name, value in record.items() if fold(str(name)) == wanted]
    if found:
        return found[0] if len(found) == 1 else ABSENT
    outer, dot, inner = _dotted(field).partition(".")
    return _inside(lookup(record, outer), inner) if dot else ABSENT


def wanted_columns(options: ReadOptions, names: Sequence[str]) -> list[str]:
    """Choose, of a file's top-level columns, those that the text, the key, the metadata and `where` come from."""
    return wanted_among((*options.columns, options.id_field or DEFAULT_ID_FIELD), names)


def wanted_among(fields: Iterable[str], names: Sequence[str]) -> list[str]:
    """Choose the top-level columns that are these fields, or hold them."""
    wanted = {fold(name) for field in fields for name in (field, _dotted(field).partition(".")[0])}
    return [name for name in names if fold(name) in wanted and names.count(name) == 1]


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


def from_record(position: int, record: Any, options: ReadOptions, names: Sequence[str] | None = None) -> ParsedRow:
    """Make a row of a record. If only some of the file's columns were read, `names` lists them all, for messages."""
    if not isinstance(record, dict):
        return Reject(position, "not_an_object", "the row is JSON, but not an object with fields")
    key = lookup(record, options.id_field or DEFAULT_ID_FIELD)
    if options.is_plain and (text := lookup(record, options.text_fields[0])) is not ABSENT:
        return document(position, text, as_key(key), options)
    if key is ABSENT and options.id_field:
        key = lookup(dict(options.folder_columns), options.id_field)
    if options.kind == "chat":
        return _conversation(position, record, as_key(key), options, names)
    values, lacking = _values(record, options.columns, options, names)
    if left_out := _unless_matching(position, values, lacking, options):
        return left_out
    if lacking and all(field in lacking.columns for field in options.text_fields):
        return missing(position, lacking.found, options)
    text = _joined([values[field] for field in options.text_fields])
    return _described(document(position, text, as_key(key), options), values, lacking, options)


def from_text(position: int, text: Any, columns: Mapping[str, Any], options: ReadOptions) -> ParsedRow:
    """Make a row of a text that is no field, such as a page's. `where` and `metadata` see `columns`, and `text`."""
    if options.kind == "chat":
        return Reject(position, "not_a_conversation", "this format holds only text; give it a source of kind text")
    key = as_key(lookup(columns, options.id_field or DEFAULT_ID_FIELD))
    if not (options.metadata or options.where):
        return document(position, text, key, options)
    values, lacking = _values({"text": text, **columns}, options.metadata + options.where_columns, options, None)
    left_out = _unless_matching(position, values, lacking, options)
    return left_out or _described(document(position, text, key, options), values, lacking, options)


def missing(position: int, names: Sequence[str], options: ReadOptions) -> Reject:
    fields = " or ".join(f'"{field}"' for field in options.text_fields)
    return Reject(position, "missing_field", f"no field {fields} (found: {listed(names)})")


def listed(names: Sequence[str]) -> str:
    shown = [printable(name[:60]) for name in names[:_NAMES_SHOWN]] + ["..."] * (len(names) > _NAMES_SHOWN)
    return ", ".join(shown) or "none"


def _conversation(
    position: int, record: dict[str, Any], key: str | None, options: ReadOptions, names: Sequence[str] | None
) -> ParsedRow:
    values, lacking = _values(record, options.metadata + options.where_columns, options, names)
    if left_out := _unless_matching(position, values, lacking, options):
        return left_out
    found = {field: value for field in options.text_fields if (value := lookup(record, field)) is not ABSENT}
    try:
        messages = options.shape.messages_of(found)
    except NoConversation as flaw:
        return Reject(position, *flaw.args)
    if messages is None:
        wanted = SHAPES if options.text_field == "text" else " and ".join(options.shape.fields[1:])
        return Reject(position, "missing_field", f"no {wanted} (found: {listed(names or list(map(str, record)))})")
    return _described(document(position, as_transcript(messages), key, options), values, lacking, options)


@cache
def _dotted(field: str) -> str:
    return _BRACKETED_POSITION.sub(r".\1", field)


def _inside(value: Any, path: str) -> Any:
    if isinstance(value, dict):
        return lookup(value, path)
    step, dot, rest = path.partition(".")
    if isinstance(value, list) and _POSITION.fullmatch(step) and -len(value) <= int(step) < len(value):
        return _inside(value[int(step)], rest) if dot else value[int(step)]
    return ABSENT


def _values(
    record: Mapping[str, Any], fields: Iterable[str], options: ReadOptions, names: Sequence[str] | None
) -> tuple[dict[str, Any], Lacking | None]:
    """Look up each field in the record, and then among the folders' columns. One that neither has is null."""
    values, absent = {}, []
    for field in fields:
        value = lookup(record, field)
        if value is ABSENT and options.folder_columns:
            value = lookup(dict(options.folder_columns), field)
        if value is ABSENT and not (names and len(matches(names, field)) == 1):  # else it is inside a null
            absent.append(field)
        values[field] = None if value is ABSENT else value
    if not absent:
        return values, None
    return values, Lacking(tuple(absent), (*(names or _names(record)), *(name for name, _ in options.folder_columns)))


def _unless_matching(
    position: int, values: dict[str, Any], lacking: Lacking | None, options: ReadOptions
) -> NotMatching | Reject | None:
    verdict = condition.holds(values) if (condition := options.condition) else True
    if isinstance(verdict, Unclear):
        remedy = "test for such values first, or use TRY_CAST; dates must be written as 2024-01-31"
        return Reject(position, "not_comparable", f"`where` cannot work out {verdict.test} for this row; {remedy}")
    return None if verdict else NotMatching(position, lacking=lacking)


def _joined(parts: list[Any]) -> Any:
    """Join the text fields that hold something. If a part is not text, return it, so that the row is rejected."""
    if len(parts) == 1:
        return parts[0]
    present = [str(part) if type(part) in (Number, int, float, Decimal) else part for part in parts if part is not None]
    if odd := [part for part in present if not isinstance(part, str | bytes) and part != []]:
        return odd[0]
    texts = [part.encode(errors="surrogatepass") if isinstance(part, str) else part for part in present if part]
    return b"\n\n".join(text for text in texts if text.strip()) if present else None


def _described(row: ParsedRow, values: dict[str, Any], lacking: Lacking | None, options: ReadOptions) -> ParsedRow:
    if not isinstance(row, ParsedDocument):
        return row
    try:
        stored = metadata.encoded({field: values[field] for field in options.metadata}) if options.metadata else None
    except RecursionError:
        return too_deep(row.position, options)
    if stored and len(stored) > options.max_row_bytes:
        return too_large(row.position, options)
    return ParsedDocument(row.position, row.doc_id, row.key, row.utf8, stored, None, lacking)


def _names(record: Mapping[str, Any]) -> list[str]:
    names = []
    for name, value in record.items():
        names += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) and value else [str(name)]
    return names
