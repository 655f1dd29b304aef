"""Turning the rows of a user's task file into questions."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from lakemill.errors import UsageError
from lakemill.storage.suites import Question, TaskKind

_Row = dict[str, Any]
_SHAPES = "query, choices and gold; context and continuation; or question and answer"


class _Malformed(Exception):
    """What is wrong with a row. It never quotes the row's text."""


def read_questions(path: str, rows: Iterable[tuple[int, _Row]]) -> tuple[TaskKind, list[Question]]:
    """Read every row as a question of the first row's kind, or name the first row that is not one."""
    kind, questions = None, []
    for position, written in rows:
        row = {str(name).strip().casefold(): value for name, value in written.items()}
        try:
            kind = kind or _kind_of(row)
            questions.append(_KINDS[kind][1](row))
        except _Malformed as flaw:
            raise UsageError(f"{path}:{position} is no question: {flaw}. Correct the row, or remove it.") from None
    if kind is None:
        raise UsageError(f"{path} holds no questions. Each row needs {_SHAPES}.")
    return kind, questions


def _kind_of(row: _Row) -> TaskKind:
    """Choose the kind that the row has every field of, or else one that it has some field of."""
    if "choices" in row:  # never read as a short-answer question, which would ignore the choices
        return "choice"
    for has in (all, any):
        for kind, (fields, _) in _KINDS.items():
            if has(field in row for field in fields):
                return kind
    raise _Malformed(f"it has {', '.join(row) or 'no fields'}, and needs {_SHAPES}")


def _choice(row: _Row) -> Question:
    prompt, listed, gold = _text(row, "query"), _field(row, "choices"), _field(row, "gold")
    if isinstance(listed, str):  # a CSV cell
        try:
            listed = json.loads(listed)
        except ValueError:
            listed = None
    if not isinstance(listed, list) or len(listed) < 2:
        raise _Malformed('choices should be a list of two or more texts, such as ["yes", "no"]')
    choices = [_as_text(choice, "each choice") for choice in listed]
    indexes = [str(index) for index in range(len(choices))]
    if (index := str(gold).strip().removesuffix(".0")) not in indexes:
        raise _Malformed(f"gold should be the index of the right choice, from 0 to {len(choices) - 1}")
    return Question(prompt=prompt, choices=choices, answers=[choices[int(index)]])


def _cloze(row: _Row) -> Question:
    return Question(prompt=_text(row, "context"), answers=[_text(row, "continuation")])


def _short_answer(row: _Row) -> Question:
    prompt, answer = _text(row, "question"), _field(row, "answer")
    answers = answer if isinstance(answer, list) and answer else [answer]
    return Question(prompt=prompt, answers=[_as_text(each, "answer") for each in answers])


def _field(row: _Row, name: str) -> Any:
    if name not in row:
        raise _Malformed(f'it has no field "{name}" (found: {", ".join(row) or "none"})')
    return row[name]


def _text(row: _Row, name: str) -> str:
    return _as_text(_field(row, name), name)


def _as_text(value: Any, name: str) -> str:
    """Take a text or a number, without the spaces at its ends: one space is put between a prompt and its answer."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise _Malformed(f"{name} should be a text")
    if not str(value).strip():
        raise _Malformed(f"{name} is empty")
    try:
        return str(value).strip(" ").encode().decode()
    except UnicodeEncodeError:
        raise _Malformed(f"{name} holds half of a surrogate pair") from None


_KINDS: dict[TaskKind, tuple[tuple[str, ...], Callable[[_Row], Question]]] = {
    "choice": (("query", "choices", "gold"), _choice),
    "cloze": (("context", "continuation"), _cloze),
    "answer": (("question", "answer"), _short_answer),
}
