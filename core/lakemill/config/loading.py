"""Reading a config file: YAML, then overrides, then `${VAR}`, then validation."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from lakemill import secrets
from lakemill.config.messages import explain
from lakemill.config.pipeline import Config
from lakemill.errors import UsageError
from lakemill.storage import Location, locate

VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, where YAML would let the second silently win."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f'"{key.value}" is set twice', problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load_config(
    path: str | os.PathLike[str] = "lakemill.yaml", overrides: Mapping[str, Any] | Iterable[str] = ()
) -> Config:
    """Read and validate a config. `overrides` maps dotted keys to values, or lists `dotted.key=YAML` strings."""
    file = locate_config(path)
    return validate(expand(read_values(file, overrides), ""), file)


def locate_config(path: str | os.PathLike[str]) -> Path | Location:
    """A config may lie in S3. On the command line its URI has been through Path, which drops a slash."""
    uri = re.fullmatch(r"s3://?([^/].*)", os.fspath(path))
    return locate(f"s3://{uri[1]}") if uri else Path(path).absolute()


def validate(values: dict[str, Any], file: Path | Location) -> Config:
    secrets.remember(values)
    folder = file.parent if isinstance(file, Path) else file.uri.rpartition("/")[0]
    try:
        return Config.model_validate(values, context={"folder": folder})
    except ValidationError as error:
        raise UsageError(secrets.scrub(f"{file}: {explain(error)}")) from None


def read_values(file: Path | Location, overrides: Mapping[str, Any] | Iterable[str] = ()) -> dict[str, Any]:
    """The file's mapping with the overrides, and with `${VAR}` unexpanded."""
    try:
        values = _parse(file.read_bytes(), str(file))
    except FileNotFoundError:
        raise UsageError(f"{file} does not exist. Name a config with -c, or write one with: lakemill init .") from None
    except OSError as error:
        raise UsageError(f"Cannot read the config {file}: {error.strerror}. Name a YAML file with -c.") from None
    if not isinstance(values, dict):
        raise UsageError(f"{file} should be a YAML mapping with at least name and sources. `lakemill init` writes one.")
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides):
        _assign(values, key, value)
    return values


def _parse(text: str | bytes, origin: str) -> Any:
    # The parser's own message quotes the line, which may hold a password.
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{origin}{line}: {error.problem}. Correct the YAML there.") from None
    except (yaml.YAMLError, ValueError):
        raise UsageError(
            f"{origin} is not YAML text. Save it as UTF-8, and quote values that look like dates."
        ) from None


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not key or not equals:
        raise UsageError(f'--set takes dotted.key=VALUE, such as train.lr=0.001, and got "{override}".')
    return key, _parse(value, f"--set {key}")


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
    node: Any = values
    for part in parents:
        slot = _slot(node, part, key)
        if isinstance(node, dict) and node.get(slot) is None:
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
