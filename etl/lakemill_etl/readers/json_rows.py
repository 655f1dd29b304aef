"""Reading JSON Lines, JSON arrays and runs of indented objects, told apart by content rather than by name."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, chain, islice
from typing import Any, BinaryIO

from pydantic_core import SchemaValidator, core_schema

from lakemill_etl.readers.encoding import Decoder, peek
from lakemill_etl.readers.fields import ABSENT, DEFAULT_ID_FIELD, as_key, from_record, lookup
from lakemill_etl.readers.json_values import top_level_values
from lakemill_etl.readers.lines import numbered_lines
from lakemill_etl.readers.rows import (
    ByteRange,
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


def read(stream: BinaryIO, decode: Decoder, options: ReadOptions, byte_range: ByteRange | None) -> Iterator[ParsedRow]:
    if byte_range or is_json_lines(peek(stream)):
        values = numbered_lines(stream, options.max_row_bytes, byte_range)
    else:
        values = top_level_values(stream, options.max_row_bytes)
    records = _records(values, decode, options)
    first = list(islice(records, 2))
    if byte_range is None and len(first) == 1 and (inner := _unwrap(first[0][1], options)):
        first = list(enumerate(inner, 1))
    for position, record in chain(first, records):
        yield record if isinstance(record, ParsedDocument | Reject) else from_record(position, record, options)


def _records(
    values: Iterator[tuple[int, bytes | None]], decode: Decoder, options: ReadOptions
) -> Iterator[tuple[int, Any]]:
    ordinary_row = fast_reader(options)
    for position, data in values:
        if data is None:
            yield position, too_large(position, options)
        elif row := ordinary_row(position, data):
            yield position, row
        elif (text := decode(data)) is None:
            yield position, undecodable(position, options)
        elif isinstance(records := parse(position, text, options), Reject):
            yield position, records
        else:
            for record in records:
                yield position, record


@cache
def fast_reader(options: ReadOptions) -> Callable[[int, bytes], ParsedDocument | None]:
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
    values, index = [], 0
    try:
        while (index := _skip(text, index)) < len(text):
            value, index = _PARSER.raw_decode(text, index)
            values.append(value)
    except json.JSONDecodeError as error:
        return Reject(position, "malformed", f"not JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}")
    except RecursionError:
        return too_deep(position, options)
    if len(values) > 1 and not all(isinstance(value, dict) for value in values):
        return Reject(position, "malformed", "not JSON: more follows the first value")
    return values


def _skip(text: str, index: int) -> int:
    gap = _BETWEEN_VALUES.match(text, index)
    return gap.end() if gap else index


def _depth(text: str) -> int:
    return max(accumulate(1 if bracket in "[{" else -1 for bracket in _NOT_A_BRACKET.sub("", text)), default=0)


def _unwrap(record: Any, options: ReadOptions) -> list[Any] | None:
    """Return the records inside an export such as {"count": 2, "data": [{...}, {...}]}."""
    if not isinstance(record, dict) or lookup(record, options.text_field) is not ABSENT:
        return None
    lists = [
        value
        for value in record.values()
        if isinstance(value, list)
        and any(isinstance(item, dict) and lookup(item, options.text_field) is not ABSENT for item in value)
    ]
    return lists[0] if len(lists) == 1 else None
