"""Parsing YAML within stated limits, since a few hundred bytes of aliases can stand for billions of values."""

from dataclasses import dataclass
from typing import Any

import yaml

from lakemill.errors import UsageError

MOST_BYTES = 1_000_000
MOST_LEVELS = 32
MOST_VALUES = 100_000  # with aliases expanded, as is the next
MOST_CHARACTERS = 10_000_000
_LONGEST_NUMBER = 100

_TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep"
_TOO_MANY = f"with its aliases expanded, it has more than {MOST_VALUES:,} values"
_TOO_LONG = f"with its aliases expanded, it has more than {MOST_CHARACTERS:,} characters"
_RECURSIVE = "an alias stands inside the value that it names"


@dataclass(frozen=True)
class _Extent:
    """The size of a value once its aliases are expanded."""

    values: int
    characters: int
    levels: int


class _Loader(yaml.SafeLoader):
    """Measures each value before any is built, and refuses a key given twice, where YAML lets the second win."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = self._composed = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth, self._composed = self._depth + 1, self._composed + 1
        _require(self._depth <= MOST_LEVELS, _TOO_DEEP, mark)
        _require(self._composed <= MOST_VALUES, _TOO_MANY, mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if is_alias:
            _require(node in self._extents, _RECURSIVE, mark)
        else:
            self._extents[node] = self._measure(node)
        extent = self._extents[node]
        _require(self._depth + extent.levels <= MOST_LEVELS, _TOO_DEEP, mark)
        _require(extent.values <= MOST_VALUES, _TOO_MANY, mark)
        _require(extent.characters <= MOST_CHARACTERS, _TOO_LONG, mark)
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            is_short = len(node.value) <= _LONGEST_NUMBER or not node.tag.endswith((":int", ":float"))
            _require(is_short, f"a number has more than {_LONGEST_NUMBER} characters", node.start_mark)
            return _Extent(1, len(node.value), 1)
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children, seen = [child for pair in node.value for child in pair], set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                _require(key.value not in seen, f'"{key.value}" is set twice', key.start_mark)
                seen.add(key.value)
        inside = [self._extents[child] for child in children]
        return _Extent(
            1 + sum(each.values for each in inside),
            sum(each.characters for each in inside),
            1 + max((each.levels for each in inside), default=0),
        )


def _require(condition: bool, problem: str, mark: yaml.Mark) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse one document, or raise a UsageError of one line that begins with `origin`."""
    if len(text) > MOST_BYTES:
        raise UsageError(f"{origin} is over {MOST_BYTES:,} bytes, the most that a config may have. Shorten it.")
    # The parser's own message quotes the line, which may hold a password.
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(str(error.problem).split())[:200]
        raise UsageError(f"{origin}{line}: {problem}. Correct the YAML there.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, OverflowError):
        raise UsageError(
            f"{origin} is not YAML text. Save it as UTF-8, and quote values that look like dates or begin with !."
        ) from None


def plain_copy(value: Any, origin: str) -> Any:
    """Copy a value so that no part of it is shared, and hold it to the limits, wherever its parts came from."""
    values = characters = 0

    def copy(item: Any, level: int) -> Any:
        nonlocal values, characters
        values, characters = values + 1, characters + (len(item) if isinstance(item, str | bytes) else 0)
        for within, problem in (
            (level <= MOST_LEVELS, _TOO_DEEP),
            (values <= MOST_VALUES, _TOO_MANY),
            (characters <= MOST_CHARACTERS, _TOO_LONG),
        ):
            if not within:
                raise UsageError(f"{origin}: {problem}. Make it smaller.")
        if isinstance(item, dict):
            return {key: copy(inner, level + 1) for key, inner in item.items()}
        return [copy(inner, level + 1) for inner in item] if isinstance(item, list) else item

    return copy(value, 1)
