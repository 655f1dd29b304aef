"""Telling prose from code by the look of one line, in any programming language. A doubtful line counts as code."""

import numpy as np

from lakemill_etl.curation.text.compiled import compiled

# A sentence is prose at the margin, long or with a capital. A prologue is what must open a program, such as `#!`.
PLAIN, SENTENCE, CODE, PROLOGUE, COMMENT, OPEN_COMMENT, FENCE, JSON = range(8)

_PROSE_WORDS = 5  # in a row
_OPENINGS = {
    PROLOGUE: ["#!", "<?", "# -*-", "//go:", "// +build"],
    CODE: [
        *("#include", "#define", "#if", "#endif", "#pragma", "$ ", ">>>", "@", "|", "+-"),
        *(f"{word} " for word in ("import", "from", "def", "class", "return", "package", "using", "export", "sudo")),
        *(f"{word} " for word in ("SELECT", "FROM", "WHERE", "JOIN", "GROUP BY", "ORDER BY", "RUN")),
    ],
    COMMENT: ["#", "//", "-- ", "; ", ";;", "% ", "%%"],
    OPEN_COMMENT: ["/*"],
    FENCE: ["```", "~~~"],
    JSON: ["[{", "[ {", '["', "[[", '{"', '{ "'],
}
_OPENING_KINDS = np.array([kind for kind, some in _OPENINGS.items() for _ in some])
_OPENING_BYTES = np.array([list(each.encode().ljust(12, b"\0")) for some in _OPENINGS.values() for each in some], "u1")
_MAY_OPEN = np.isin(np.arange(256), _OPENING_BYTES[:, 0])
_ENDS_CODE, _IS_BRACKET = (np.isin(np.arange(256), list(some)) for some in (b"{};([\\", b"{["))
_IS_CAPITAL = np.isin(np.arange(256), range(ord("A"), ord("Z") + 1))

# What a byte does to a run of words: nothing, or it is a letter, a space, an operator, an opening bracket and so on.
_NEUTRAL, _LETTER, _SPACE, _OPERATOR, _EQUALS, _CALL, _COLON, _DASH, _WIDE = range(9)
_ROLES = np.zeros(256, np.uint8)
for _role, _members in {
    _LETTER: [*b"0123456789", *range(65, 91), *range(97, 123), *range(128, 256)],
    _SPACE: b" \t",
    _OPERATOR: b"_{}<\\",
    _EQUALS: b"=",
    _CALL: b"([",
    _COLON: b":",
    _DASH: b"-",
    _WIDE: range(0xE0, 0xEE),  # begins a character of the scripts from India to Japan, many of which have no spaces
}.items():
    _ROLES[list(_members)] = _role
_SLASH, _BACKSLASH = b"/\\"


@compiled
def kind_of(data: np.ndarray, start: int, end: int, indented: bool) -> int:
    opening = _opening(data, start, end)
    if opening != PLAIN:
        return CODE if opening == JSON and indented else opening
    first, last = data[start], data[end - 1]
    if end - start == 1 and _IS_BRACKET[first] and not indented:
        return JSON
    indented = indented and first < 128  # a bullet may be indented
    has_capital = first >= 128 or (_IS_CAPITAL[first] and not _IS_CAPITAL[data[min(start + 1, end - 1)]])
    enough = _PROSE_WORDS if has_capital else 2 * _PROSE_WORDS
    words, has_operator = _read(data, start, end, enough, has_capital)
    if words >= enough and not indented and last != _BACKSLASH:
        return SENTENCE
    is_terse = words < _PROSE_WORDS and (indented or _ENDS_CODE[last])
    return CODE if has_operator or is_terse or last == _BACKSLASH else PLAIN


@compiled
def _opening(data: np.ndarray, start: int, end: int) -> int:
    if _MAY_OPEN[data[start]]:
        for number in range(len(_OPENING_KINDS)):
            length = 0
            while start + length < end and data[start + length] == _OPENING_BYTES[number, length] != 0:
                length += 1
            if not _OPENING_BYTES[number, length]:
                return _OPENING_KINDS[number]
    return PLAIN


@compiled
def _read(data: np.ndarray, index: int, end: int, enough: int, has_capital: bool) -> tuple[int, bool]:
    """Count the most words in a row, and say whether there is an operator or a flag outside any URL.

    It stops at `enough` words, and at an assignment or a call: words that follow one are in a string. Other operators
    end a row of words, unless the line begins with a capital.
    """
    words, most, has_operator, before = 0, 0, False, _SPACE
    while index < end and words < enough:
        role = _ROLES[data[np.uint64(index)]]
        index += 1
        if role <= _SPACE:
            words += (role == _LETTER) & (before == _SPACE)
        elif role == _WIDE:
            words += 1
        elif role == _EQUALS or (role == _CALL and before == _LETTER):
            return max(most, words), True
        elif role == _COLON and index + 1 < end and data[index] == data[index + 1] == _SLASH:
            while index < end and _ROLES[data[index]] != _SPACE:
                index += 1
        elif (
            role == _OPERATOR
            or (role == before == _COLON)
            or (role == _DASH and before == _SPACE and index < end and _is_flag(data, index, end))
        ):
            words, most, has_operator = words * has_capital, max(most, words), True
        before = role
    return max(most, words), has_operator


@compiled
def _is_flag(data: np.ndarray, index: int, end: int) -> bool:
    """Whether a dash before `index` begins a command's option."""
    index += _ROLES[data[index]] == _DASH
    return index < end and 97 <= data[index] <= 122
