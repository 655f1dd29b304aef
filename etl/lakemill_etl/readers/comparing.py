"""Comparing values as SQL does, whatever type the file's format gave them: a CSV cell "7" equals the number 7."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import ROUND_HALF_UP, Decimal
from functools import lru_cache
from typing import Any

_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,9})?\s*", re.ASCII)
_ISO_DATE = re.compile(r"\s*\d{4}-\d\d-\d\d")
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "1"), True) | dict.fromkeys(("false", "f", "no", "0"), False)


class Number(str):
    """A JSON number as it was written, so that the id 1.10 does not become 1.1."""


@dataclass(frozen=True)
class Unclear:
    """The result of a test on a value of the wrong kind, such as `'n/a' > 3`. It never quotes the value."""

    test: str


Truth = bool | Unclear | None  # None is SQL's unknown


def plain(value: Any) -> Any:
    """Prepare a column's value: NaN is null, and bytes are text."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if value != value or (type(value) is Number and value == "NaN") else value


def both(left: Truth, right: Truth) -> Truth:
    return False if left is False or right is False else _least_certain(left, right)


def either(left: Truth, right: Truth) -> Truth:
    return True if left is True or right is True else _least_certain(left, right)


def negated(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else truth


def equal(left: Any, right: Any, test: str) -> Truth:
    if not (_is_known(left) and _is_known(right)):
        return _least_certain(left, right)
    if isinstance(left, list | dict) or isinstance(right, list | dict):
        return Unclear(test)
    if type(left) is str is type(right) and not _ISO_DATE.match(left):
        return left == right
    convert = _common_kind(left, right)
    one, other = convert(left), convert(right)
    return as_text(left) == as_text(right) if one is None or other is None else bool(one == other)


def ordered(compare: Callable[[Any, Any], bool], left: Any, right: Any, test: str) -> Truth:
    if not (_is_known(left) and _is_known(right)):
        return _least_certain(left, right)
    convert = _common_kind(left, right)
    if convert is as_text and as_number(left) is not None and as_number(right) is not None:
        convert = as_number
    one, other = convert(left), convert(right)
    if one is None or other is None:
        return None if "" in (left, right) else Unclear(test)
    return compare(one, other)


def within(value: Any, choices: Any, test: str) -> Truth:
    if not isinstance(choices, list):
        return None if choices is None else Unclear(test)
    result: Truth = False
    for choice in choices:
        if (result := either(result, equal(value, choice, test))) is True:
            break
    return result


def length(value: Any) -> Any:
    return len(value if isinstance(value, list | dict) else as_text(value) or "") if _is_known(value) else value


def cast(value: Any, convert: Callable[[Any], Any], test: str | None) -> Any:
    """Convert a value. One that does not fit is Unclear, or null if there is no `test` to name."""
    if not _is_known(value):
        return value
    converted = convert(value)
    return Unclear(test) if converted is None and test and value != "" else converted


def as_truth(value: Any, test: str) -> Truth:
    return cast(value, as_boolean, test)


def as_text(value: Any) -> str | None:
    if isinstance(value, list | dict):
        return None
    if isinstance(value, date | time):
        return value.isoformat()
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_boolean(value: Any) -> bool | None:
    return value if isinstance(value, bool) else _BOOLEANS.get(str(value).strip().lower())


def as_number(value: Any) -> Decimal | None:
    if isinstance(value, Decimal | int | float):
        return Decimal(repr(value) if isinstance(value, float) else value)
    return Decimal(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else None


def as_integer(value: Any) -> Decimal | None:
    number = as_number(value)
    return None if number is None else number.to_integral_value(ROUND_HALF_UP)


def as_time(value: Any) -> datetime | None:
    """Read a date or a time in ISO 8601. A date is its midnight, and a time without a zone is in UTC."""
    if isinstance(value, str):
        value = _parsed_time(value) if _ISO_DATE.match(value) else None
    if isinstance(value, datetime):
        return value if value.tzinfo else value.replace(tzinfo=UTC)
    return datetime.combine(value, time(), UTC) if isinstance(value, date) else None


def as_day(value: Any) -> date | None:
    moment = as_time(value)
    return moment.date() if moment else None


@lru_cache(1024)
def _parsed_time(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text.strip().removesuffix(" UTC"))
    except ValueError:
        return None


def _common_kind(left: Any, right: Any) -> Callable[[Any], Any]:
    if isinstance(left, bool) or isinstance(right, bool):
        return as_boolean
    if as_time(left) or as_time(right):
        return as_time
    return as_number if any(isinstance(each, Number | Decimal | int | float) for each in (left, right)) else as_text


def _is_known(value: Any) -> bool:
    return value is not None and not isinstance(value, Unclear)


def _least_certain(left: Any, right: Any) -> Any:
    return next((each for each in (left, right) if isinstance(each, Unclear)), None if right is None else left)
