"""Turning pydantic's findings into sentences that name the key and the remedy."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from lakemill import secrets
from lakemill.config.pipeline import Config

_MOST_LISTED, _LONGEST_QUOTED = 20, 200


def explain(error: ValidationError) -> str:
    sentences: dict[str, str] = {}
    for problem in error.errors():
        key, section = _locate(problem["loc"])
        if key not in sentences:  # a union reports once for each of its arms
            sentences[key] = _sentence(_short(key), section, problem) if len(sentences) < _MOST_LISTED else ""
    lines = [line for line in sentences.values() if line]
    heading = f"{len(sentences):,} problems" + (f", of which the first {len(lines)}" * (len(lines) < len(sentences)))
    return lines[0] if len(lines) == 1 else "\n  ".join([heading, *lines])


def _short(text: str) -> str:
    text = secrets.scrub(text)  # first, since half a secret would not be recognised
    return text if len(text) <= _LONGEST_QUOTED else f"{text[:_LONGEST_QUOTED]}..."


def _sentence(key: str, section: type[BaseModel], problem: ErrorDetails) -> str:
    if problem["type"] == "extra_forbidden":
        return f'unknown key "{key}". {_suggestion(key, section)}'
    if problem["type"] == "missing":
        return f"{key} is required. Add it."
    if problem["type"] == "model_type":
        return f"{key} should be a section of keys and values."
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    value = problem["input"]
    if isinstance(value, dict | list) or secrets.is_secret_key(key.rpartition(".")[2]):
        return f"{key} {message}.".lstrip()
    return f"{key} is {_short(repr(value))}, but {message}."


def _suggestion(key: str, section: type[BaseModel]) -> str:
    parent, dot, name = key.rpartition(".")
    known = list(_fields(section))
    elsewhere = [
        f"{top}.{name}"
        for top, annotation in _fields(Config).items()
        if any(name in _fields(other) for other in _sections(annotation))
    ]
    if close := get_close_matches(name, known, n=1):
        return f'Did you mean "{parent}{dot}{close[0]}"?'
    if elsewhere:
        return f'Did you mean "{elsewhere[0]}"?'
    return f"Known keys: {', '.join(known)}."


def _locate(location: tuple[int | str, ...]) -> tuple[str, type[BaseModel]]:
    """The dotted key at a location, and the section that holds it."""
    key = ""
    holder: type[BaseModel] = Config
    inner: type[BaseModel] | None = Config
    for part in location:
        if isinstance(part, int):
            key += f"[{part}]"
        elif inner is not None:
            key, holder = f"{key}.{part}", inner
            inner = next(_sections(_fields(holder).get(part)), None)
    return key.lstrip("."), holder


def _fields(section: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in section.model_fields.items()}


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)
