"""Write the reference in docs/configuration.md from the config classes. `make docs` runs this.

A key's description is the docstring below its field. It is read from the source here, and not by pydantic's
`use_attribute_docstrings`, which would parse that source whenever a command, a DAG or a Spark worker starts.
"""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from lakemill.config import Config
from lakemill.config.section import Section

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARKER = "<!-- `make docs` writes everything below from core/lakemill/config. Edit the docstrings there. -->\n"

_SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", NoneType: "`null`", Any: "anything"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def page() -> str:
    """Return the page as it should be: its present text down to the marker, and then the reference."""
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return introduction + MARKER + "".join(_section(Config, "", ""))


def descriptions(section: type[Section]) -> dict[str, str]:
    """Read the docstring below each field of a section, by the field's name."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(section))).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for statement, following in pairwise(definition.body):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    if missing := [name for name in section.model_fields if not found.get(name)]:
        raise ValueError(f"{section.__name__}.{missing[0]} has no description. Write a docstring below the field.")
    return found


def _section(section: type[Section], path: str, summary: str) -> Iterator[str]:
    """Yield one section's heading and table, and then those of the sections inside it."""
    yield f"\n### `{path}`\n\n{summary}\n" if path else "\n## Keys\n"
    yield "\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n"
    described, inside = descriptions(section), []
    for name, field in section.model_fields.items():
        key, kind, meaning = field.alias or name, _type(field.annotation, field.metadata), described[name]
        shown = f"`{key}`"
        if inner := _section_in(field.annotation):
            inner_path = _nearest_paths()[inner]  # a section that is used twice is listed once
            if inner_path == _path_of(path, key, field):
                inside.append((inner, inner_path, meaning))
                meaning = meaning.partition(". ")[0].removesuffix(".") + "."
            anchor = re.sub(r"\W", "", inner_path)
            shown = f"[{shown}](#{anchor})"
        cells = (shown, kind, _default(field), meaning)
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"
    for arguments in inside:
        yield from _section(*arguments)


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _path_of(holder: str, key: str, field: FieldInfo) -> str:
    return f"{holder}.{key}".lstrip(".") + "[]" * (get_origin(field.annotation) is list)


@cache
def _nearest_paths() -> dict[type[Section], str]:
    """Give each section the first of its paths that is nearest to the top."""
    found: dict[type[Section], str] = {Config: ""}
    queue: list[type[Section]] = [Config]
    for section in queue:
        for name, field in section.model_fields.items():
            if (inner := _section_in(field.annotation)) and inner not in found:
                found[inner] = _path_of(found[section], field.alias or name, field)
                queue.append(inner)
    return found


def _type(annotation: Any, metadata: Iterable[Any] = ()) -> str:
    """Say in words which values an annotation allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(arguments[0], [*arguments[1:], *metadata])
    if origin in (Union, UnionType):
        return " or ".join(map(_type, arguments))
    if origin is Literal:
        *others, last = map(_code, arguments)
        return f"{', '.join(others)} or {last}" if others else last
    limits = _limits(metadata)
    if origin is list:
        return f"{'non-empty ' * ('min_length' in limits)}list of {_plural(arguments[0])}"
    if origin is tuple:
        [kind] = {_plural(argument) for argument in arguments}
        return f"list of {len(arguments)} {kind}"
    if origin is dict:
        return f"map to {_plural(arguments[1])}"
    if _section_in(annotation):
        return "section"
    bounds = " and ".join(f"{sign} {limits[name]:,}" for name, sign in _BOUNDS.items() if name in limits)
    return f"{_SCALARS[annotation]} {bounds}".strip()


def _plural(annotation: Any) -> str:
    return re.sub(r"^(integer|number|string|boolean|section|map)\b", r"\1s", _type(annotation))


def _limits(metadata: Iterable[Any]) -> dict[str, float]:
    """Collect a type's limits. A later one, as in `Annotated[Share, Field(lt=1)]`, replaces that on its side."""
    limits: dict[str, float] = {}
    for item in metadata:
        for constraint in item.metadata if isinstance(item, FieldInfo) else [item]:
            for side in (("ge", "gt"), ("le", "lt"), ("min_length",)):
                if given := {name: getattr(constraint, name) for name in side if hasattr(constraint, name)}:
                    limits = {name: limit for name, limit in limits.items() if name not in side} | given
    return limits


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    return "" if isinstance(default, Section) else _code(default)


def _code(value: Any) -> str:
    """Spell a value as it is written in YAML."""
    is_word = isinstance(value, str) and re.fullmatch(r"[\w.]+", value)
    return f"`{value if is_word else json.dumps(value).removesuffix('.0')}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
