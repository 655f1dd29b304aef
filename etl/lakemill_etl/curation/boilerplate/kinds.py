"""Telling prose from code by the look of one line, in any programming language. A doubtful line counts as code."""

import numpy as np

from lakemill_etl.curation.text.compiled import compiled

# A sentence is prose that starts at the margin with a capital. A prologue is what must open a program, such as `#!`.
PLAIN, SENTENCE, CODE, PROLOGUE, COMMENT, OPEN_COMMENT, FENCE, JSON = range(8)

_PROSE_WORDS = 5  # in a row, with no operator between them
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
_NEUTRAL, _LETTER, _SPACE, _OPERATOR, _CALL, _COLON, _DASH, _WIDE = range(8)
_ROLES = np.zeros(256, np.uint8)
for _role, _members in {
    _LETTER: [*b"0123456789", *range(65, 91), *range(97, 123), *range(128, 256)],
    _SPACE: b" \t",
    _OPERATOR: b"=_{}<\\",
    _CALL: b"([",
    _COLON: b":",
    _DASH: b"-",
    _WIDE: range(0xE0, 0xEE),  # begins a character of the scripts from India to Japan, many of which have no spaces
}.items():
    _ROLES[list(_members)] = _role
_SLASH = ord("/")


@compiled
def kind_of(data: np.ndarray, start: int, end: int, indented: bool) -> int:
    opening = _opening(data, start, end)
    if opening != PLAIN:
        return CODE if opening == JSON and indented else opening
    first, last = data[start], data[end - 1]
    if end - start == 1 and _IS_BRACKET[first] and not indented:
        return JSON
    words, has_operator = _read(data, start, end)
    is_prose = words >= _PROSE_WORDS
    indented = indented and first < 128  # a bullet may be indented
    if is_prose and not indented and (first >= 128 or (_IS_CAPITAL[first] and not _IS_CAPITAL[data[start + 1]])):
        return SENTENCE
    return CODE if has_operator or (not is_prose and (indented or _ENDS_CODE[last])) else PLAIN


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
def _read(data: np.ndarray, index: int, end: int) -> tuple[int, bool]:
    """Count the most words in a row, and say whether there is an operator, a call or a flag outside any URL."""
    words, most, has_operator, before = 0, 0, False, _SPACE
    while index < end:
        role = _ROLES[data[np.uint64(index)]]
        index += 1
        if role <= _SPACE:
            words += (role == _LETTER) & (before == _SPACE)
        elif role == _WIDE:
            words += 1
        elif role == _COLON and index + 1 < end and data[index] == data[index + 1] == _SLASH:
            while index < end and _ROLES[data[index]] != _SPACE:
                index += 1
        elif (
            role == _OPERATOR
            or (role == _CALL and before == _LETTER)
            or (role == before == _COLON)
            or (role == _DASH and before == _SPACE and index < end and _is_flag(data, index, end))
        ):
            words, most, has_operator = 0, max(most, words), True
        before = role
    return max(most, words), has_operator


@compiled
def _is_flag(data: np.ndarray, index: int, end: int) -> bool:
    """Whether a dash before `index` begins a command's option."""
    index += _ROLES[data[index]] == _DASH
    return index < end and 97 <= data[index] <= 122
