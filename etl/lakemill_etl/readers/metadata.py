"""A row's metadata as the tables hold it: the text of one JSON object."""

import json
import math
from collections.abc import Iterator, Mapping
from datetime import date, time
from decimal import Decimal
from json.encoder import encode_basestring
from typing import Any

from lakemill_etl.readers.comparing import Number


def encoded(values: Mapping[str, Any]) -> str:
    """Write values as JSON. Numbers keep their digits, times become ISO 8601, and NaN and infinities become null."""
    text = _json(values)
    return text if text.isascii() else text.encode(errors="replace").decode()  # half of a surrogate pair


def decoded(stored: str | None) -> dict[str, Any]:
    return json.loads(stored) if stored else {}


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def _json(value: Any) -> str:
    if type(value) is str:
        return encode_basestring(value)
    match value:
        case None | bool():
            return json.dumps(value)
        case int():
            return str(value)
        case Number() | float() | Decimal():
            return str(value) if math.isfinite(float(value)) else "null"
        case Mapping():
            return "{" + ",".join(f"{encode_basestring(str(name))}:{_json(item)}" for name, item in value.items()) + "}"
        case list() | tuple():
            return "[" + ",".join(map(_json, value)) + "]"
        case date() | time():
            return f'"{value.isoformat()}"'
        case bytes():
            try:
                return encode_basestring(value.decode())
            except UnicodeDecodeError:
                return f'"{value.hex()}"'
    return encode_basestring(str(value))
