"""From a config file's bytes to a config: YAML, then overrides, then `${VAR}`, then validation."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lakemill import secrets
from lakemill.config.bounded_yaml import parse_yaml, plain_copy
from lakemill.config.messages import explain
from lakemill.config.pipeline import Config
from lakemill.errors import UsageError

VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")
Overrides = Mapping[str, Any] | Iterable[str]  # dotted keys with their values, or `dotted.key=YAML` strings
_IN_PLACE_OF = {"train.steps": "epochs", "train.epochs": "steps"}  # an override of one length replaces the other


def validate(values: dict[str, Any], origin: str, folder: Path | str, stages: Sequence[str]) -> Config:
    """Check expanded values. Relative paths resolve against `folder`, and `stages` are the names that keys may use."""
    secrets.remember(values)
    try:
        return Config.model_validate(values, context={"folder": folder, "stages": stages})
    except ValidationError as error:
        raise UsageError(secrets.scrub(f"{origin}: {explain(error)}")) from None


def parse(text: bytes, origin: str, overrides: Overrides = ()) -> dict[str, Any]:
    """Return a config file's mapping with the overrides applied, and with `${VAR}` unexpanded."""
    values = plain_copy(parse_yaml(text, origin), origin)  # or an override would change every use of an alias
    if not isinstance(values, dict):
        raise UsageError(
            f"{origin} should be a YAML mapping with at least name and sources. `lakemill init` writes one."
        )
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides):
        _assign(values, key, plain_copy(value, f"--set {key[:100]}"))
        if key in _IN_PLACE_OF and value is not None:
            values["train"].pop(_IN_PLACE_OF[key], None)
    return plain_copy(values, f"{origin}, with its overrides")


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not key or not equals:
        raise UsageError(f'--set takes dotted.key=VALUE, such as train.lr=0.001, and got "{override}".')
    return key, parse_yaml(value, f"--set {key[:100]}")


def value_at(config: Config, key: str) -> Any:
    """Return the value of a dotted key, or None if its section is not set."""
    node: Any = config
    for part in _parts(key):
        node = node[int(part)] if isinstance(node, list) else getattr(node, part, None)
    return node


def _parts(key: str) -> list[str]:
    return re.sub(r"\[(\d+)\]", r".\1", key).split(".")


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = _parts(key)
    node: Any = values
    for part in parents:
        slot = _slot(node, part, key)
        if isinstance(node, dict) and (node.get(slot) is None or node[slot] is True):  # as in `boilerplate: true`
            node[slot] = {}
        node = node[slot]
    node[_slot(node, last, key)] = value


def _slot(node: Any, part: str, key: str) -> str | int:
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise UsageError(f'Cannot set {key}: what comes before "{part}" is a single value, not a section.')
    if not part.isdecimal() or int(part) >= len(node):
        raise UsageError(f'Cannot set {key}: "{part}" should be a position in a list of {len(node)}, counted from 0.')
    return int(part)


def expand(value: Any, key: str) -> Any:
    """Replace each `${VAR}` in a value from the environment. `key` names the value in errors."""

    def lookup(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return match[0][1:]
        if name not in os.environ:
            raise UsageError(f"{key} uses ${{{name}}}, but that environment variable is not set. Export it.")
        return os.environ[name]

    if isinstance(value, dict):
        # A section whose keys are all commented out reads as null.
        kept = {
            name: item for name, item in value.items() if key or item is not None or name not in Config.model_fields
        }
        return {name: expand(item, f"{key}.{name}".lstrip(".")) for name, item in kept.items()}
    if isinstance(value, list):
        return [expand(item, f"{key}[{index}]") for index, item in enumerate(value)]
    return VARIABLE.sub(lookup, value) if isinstance(value, str) else value
