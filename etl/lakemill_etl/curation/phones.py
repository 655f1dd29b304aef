"""Phone numbers as each country writes them, which no short pattern covers. libphonenumber knows which ones exist."""

import re
from functools import lru_cache
from importlib import metadata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_RULES = 1  # raised whenever this module would redact other text
_SPACES, _DASHES = " \u00a0\u2007\u2009\u202f", "\u2010\u2011\u2012\u2013\u2212-"
_JOINT = f"[{_SPACES}./{_DASHES}]"
_HINT = rf"[0-9](?:[(){_SPACES}./{_DASHES}]{{0,3}}[0-9]){{7}}"
# Groups of digits that are no part of a word, an amount or a longer number.
_GROUPS = re.compile(
    rf"(?<![A-Za-z0-9_$€£#=])(?<![0-9][.,:/{_DASHES}])"
    rf"(?:\(\+[0-9]{{1,3}}\)|\+?[0-9]++|\([0-9]{{1,5}}\))"
    rf"(?:{_JOINT}?\([0-9]{{1,5}}\)|(?:[{_SPACES}]?[/{_DASHES}][{_SPACES}]?|{_JOINT}|(?<=\)))[0-9]++)*+"
    rf"(?![A-Za-z_%]|[,:][0-9])"
)
_WORD = re.compile(f"[^{_SPACES}]+")
_DATE = re.compile(rf"\b(?:[0-9]{{1,2}}{_JOINT}[0-9]{{1,2}}{_JOINT}(?:19|20)[0-9]{{2}}\b)")
_FEWEST_DIGITS, _MOST_DIGITS, _MOST_WORDS = 9, 17, 7  # of one number
_LONGEST_ROW = 16  # words
# Where a national number starts with 0, and where only its exact grouping tells it from other figures.
_WITH_ZERO = "GB FR DE NL BE CH AT SE FI IE IT RO UA TR IL IN PK JP KR CN TW VN TH ID PH AU NZ ZA NG EG AR".split()  # noqa: SIM905
_BY_GROUPING = ("US", "CN", "BR", "RU", "ES")

Span = tuple[int, int]


def version() -> str:
    return f"{_RULES} {metadata.version('phonenumberslite')}"


def may_hold_one(texts: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return pc.match_substring_regex(texts, _HINT).fill_null(False).to_numpy(zero_copy_only=False)


def redact(text: str) -> str:
    return _GROUPS.sub(_redacted, text)


def _redacted(groups: re.Match[str]) -> str:
    """Replace the numbers that these groups are. One other figure may stand at each end, such as a postcode.

    Among more figures, as in a table's row, only a number that begins with a plus sign or a bracket is taken.
    """
    text = groups[0]
    words = [word.span() for word in _WORD.finditer(text)] if len(text) >= _FEWEST_DIGITS else []
    announced = text[0] in "+("
    words = words[:_LONGEST_ROW] if announced or len(words) <= _LONGEST_ROW else []
    for first in range(2 if len(words) > 1 and words[0][1] > 2 else len(words[:1])):
        numbers, done = _numbers(text, words, first)
        if numbers and (len(words) - done <= 1 or announced):
            edges = [0, *(edge for number in numbers for edge in number), len(text)]
            return "[PHONE]".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    return text


def _numbers(text: str, words: list[Span], first: int) -> tuple[list[Span], int]:
    """Divide as many words as can be, from `first` on, into numbers. Returns them, and the first word left over."""
    best: tuple[list[Span], int] = [], first
    for last in range(first, min(first + _MOST_WORDS, len(words))):
        if _is_phone(text[words[first][0] : words[last][1]]):
            later, done = _numbers(text, words, last + 1)
            best = max(best, ([(words[first][0], words[last][1]), *later], done), key=lambda each: each[1])
    return best


@lru_cache(maxsize=4096)
def _is_phone(written: str) -> bool:
    groups = re.findall("[0-9]+", written)
    digits, has_plus = "".join(groups), "+" in written
    if not _FEWEST_DIGITS - has_plus <= len(digits) <= _MOST_DIGITS or written[-1] not in "0123456789":
        return False
    if has_plus or (digits.startswith("00") and len(groups) > 1):
        return written.count(".") != 1 and bool(_grouping("+" + digits.removeprefix("00"), None))
    if len(groups) < 2 or _DATE.match(written) or written.count(".") == 1:
        return False
    if digits.startswith("0"):
        return any(_grouping(digits, region)[:1] == groups[:1] for region in _WITH_ZERO)
    is_amount = all(len(group) == 3 for group in groups[1:])
    own = groups[1:] if groups[0] == "1" else groups  # North America's prefix for long distances
    return not is_amount and len(own) > 2 and any(_grouping(digits, region) == own for region in _BY_GROUPING)


def _grouping(digits: str, region: str | None) -> list[str]:
    """Group a number as its country does. One that does not exist has no groups."""
    import phonenumbers

    try:
        number = phonenumbers.parse(digits, region)
    except phonenumbers.NumberParseException:
        return []
    is_whole = phonenumbers.is_possible_number_with_reason(number) == phonenumbers.ValidationResult.IS_POSSIBLE
    if not (phonenumbers.is_valid_number(number) if region else is_whole):  # a country code is evidence enough
        return []
    return re.findall("[0-9]+", phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.NATIONAL))
