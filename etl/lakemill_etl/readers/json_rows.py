"""Reading JSON Lines, JSON arrays and runs of indented objects, told apart by content rather than by name."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, chain, islice
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from lakemill_etl.readers import json_arrays
from lakemill_etl.readers.encoding import peek
from lakemill_etl.readers.fields import ABSENT, DEFAULT_ID_FIELD, as_key, from_record, lookup
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.json_values import top_level_values
from lakemill_etl.readers.lines import numbered_lines
from lakemill_etl.readers.rows import (
    Number,
    ParsedDocument,
    ParsedRow,
    ReadOptions,
    Reject,
    doc_id,
    too_deep,
    too_large,
    undecodable,
)

_PARSER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=Number, strict=False)
_CONTAINERS = frozenset((dict, list))
_NOT_A_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.S)
_BETWEEN_VALUES = re.compile("[\\s,\ufeff\x1e\x1a]*")  # with the marks that `cat` and some exporters leave

FastReader = Callable[[int, bytes], ParsedDocument | None]


def is_json_lines(head: bytes) -> bool:
    lines = [line for line in head.splitlines()[:200] if line.strip()]
    first = lines[0].strip() if lines else b""
    if not first.startswith((b"[", b"{")):
        return True
    later_records = sum(line.startswith(b"{") and len(line.strip()) > 1 for line in lines[1:])
    if first.startswith(b"["):  # an array, unless this is a stray line above the records
        return len(lines) > 1 and first.endswith(b"]")
    if first.endswith(b"[") and lines[1:] and lines[1].rstrip().endswith(b","):  # {"data": [ and then a record a line
        return False
    return len(lines) == 1 or first.endswith((b"}", b"},")) or 2 * later_records >= len(lines) - 1


def read(file: InputFile) -> Iterator[ParsedRow]:
    options = file.options
    for position, value in unwrapped(_values(file, fast_reader(options)), file):
        yield value if isinstance(value, ParsedDocument | Reject) else from_record(position, value, options)


def values(file: InputFile) -> Iterator[tuple[int, Any]]:
    """Yield each line's or element's position, and its JSON value or a Reject."""
    return _values(file, lambda position, data: None)


def unwrapped(found: Iterator[tuple[int, Any]], file: InputFile) -> Iterator[tuple[int, Any]]:
    """Replace a file's only value, if it is an export such as {"count": 2, "data": [{...}, {...}]}, by its records."""
    first = list(islice(found, 2))
    if file.byte_range is None and len(first) == 1 and (inner := _records_inside(first[0][1], file.options)):
        first = list(enumerate(inner, 1))
    return chain(first, found)


def _values(file: InputFile, ordinary_row: FastReader) -> Iterator[tuple[int, Any]]:
    limit, done = file.options.max_row_bytes, 0
    with file.utf8() as stream:
        head = peek(stream)
        if file.byte_range or is_json_lines(head):
            yield from _parsed(numbered_lines(stream, limit, file.byte_range), file, ordinary_row)
            return
        if head.lstrip().startswith(b"["):
            if (count := (yield from json_arrays.elements(stream, file.options))) is None:
                return
            done = count
    with file.utf8() as stream:
        yield from _parsed(islice(top_level_values(stream, limit), done, None), file, ordinary_row)


def _parsed(
    found: Iterator[tuple[int, bytes | None]], file: InputFile, ordinary_row: FastReader
) -> Iterator[tuple[int, Any]]:
    options = file.options
    for position, data in found:
        if data is None:
            yield position, too_large(position, options)
        elif row := ordinary_row(position, data):
            yield position, row
        elif (text := file.decode(data)) is None:
            yield position, undecodable(position, options)
        elif isinstance(records := parse(position, text, options), Reject):
            yield position, records
        else:
            for record in records:
                yield position, record


@cache
def fast_reader(options: ReadOptions) -> FastReader:
    """Make a parser for ordinary rows, quicker than `parse` and `from_record`. It returns None for any other row."""
    if not options.is_plain:
        return lambda position, data: None
    text_field, id_field = options.text_fields[0], options.id_field or DEFAULT_ID_FIELD
    # The text goes straight from JSON to UTF-8, in half the time that it takes by way of a str.
    fields = {text_field: core_schema.typed_dict_field(core_schema.bytes_schema())}
    decode = SchemaValidator(core_schema.typed_dict_schema(fields, extra_behavior="allow")).validate_json

    def ordinary_row(position: int, data: bytes) -> ParsedDocument | None:
        try:
            record = decode(data)
        except ValueError:
            return None
        utf8, key = record[text_field], record.get(id_field)
        if not utf8[:32].decode(errors="ignore").strip() or len(utf8) > options.max_document_bytes:
            return None
        if type(key) is not str or not key:
            key = lookup(record, id_field)
            if key is not ABSENT and not (type(key) is int and key):  # other numbers may have been written otherwise
                return None
            key = as_key(key)
        is_nested = not _CONTAINERS.isdisjoint(map(type, record.values()))
        if is_nested and data.count(b"{") + data.count(b"[") > options.max_nesting:
            return None
        return ParsedDocument(position, doc_id(utf8), key, utf8)

    return ordinary_row


def parse(position: int, text: str, options: ReadOptions) -> list[Any] | Reject:
    """Parse the JSON values in a line: none if it is blank, and several if a writer left out the line break."""
    if text.count("{") + text.count("[") > options.max_nesting and _depth(text) > options.max_nesting:
        return too_deep(position, options)
    try:
        found = list(values_in(text))
    except json.JSONDecodeError as error:
        return Reject(position, "malformed", f"not JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}")
    except RecursionError:
        return too_deep(position, options)
    if len(found) > 1 and not all(isinstance(value, dict) for value in found):
        return Reject(position, "malformed", "not JSON: more follows the first value")
    return found


def values_in(text: str) -> Iterator[Any]:
    """Yield the JSON values that follow one another in a text, with each number as written."""
    index = 0
    while (index := _skip(text, index)) < len(text):
        value, index = _PARSER.raw_decode(text, index)
        yield value


def _skip(text: str, index: int) -> int:
    gap = _BETWEEN_VALUES.match(text, index)
    return gap.end() if gap else index


def _depth(text: str) -> int:
    return max(accumulate(1 if bracket in "[{" else -1 for bracket in _NOT_A_BRACKET.sub("", text)), default=0)


def _records_inside(value: Any, options: ReadOptions) -> list[Any] | None:
    def has_text(item: Any) -> bool:
        return isinstance(item, dict) and any(lookup(item, field) is not ABSENT for field in options.text_fields)

    if not isinstance(value, dict):
        return None
    # An export may have a title of its own, as its records do.
    if all(lookup(value, field) is not ABSENT for field in options.text_fields):
        return None
    lists = [items for items in value.values() if isinstance(items, list) and any(map(has_text, items))]
    return lists[0] if len(lists) == 1 else None
