"""A config made fit to leave this machine: checked, with its variables filled in, and with no secret in it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from lakemill import secrets
from lakemill.config import Config
from lakemill.config.loading import VARIABLE, expand
from lakemill.orchestration.placement import launcher_problems, local_places
from lakemill.pipeline.config_file import load_config, locate_config, read_values

_LOOPBACK = re.compile(r"(^|//|@|,)(localhost|127(\.\d+){3}|\[::1\])(?=[:/,]|$)")


@dataclass(frozen=True)
class Portable:
    config: Config
    values: dict[str, Any]  # as the containers will read them
    variables: dict[str, str]  # the secret variables that they need, each with a key that uses it
    problems: list[str]  # on any target

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "Portable":
        config = load_config(path, overrides)
        written = read_values(locate_config(path), overrides)
        # The places as they were resolved here, since the copy lies elsewhere.
        resolved = config.plain()
        _resolve_places(written, resolved, ("home",))
        for section in ("tokenizer", "model"):
            _resolve_places(written.get(section) or {}, resolved[section], ("from",))
        for source, settled in zip(written["sources"], resolved["sources"], strict=True):
            _resolve_places(source, settled, ("path", "indexed"))
            _resolve_curation(source.get("curate") or {}, settled["curate"])
        _resolve_curation(written.get("curate") or {}, resolved["curate"])
        for key in ("reference", "tasks"):
            for number, settled in enumerate(resolved["evaluate"][key]):
                entries = written["evaluate"][key]
                if settled["path"]:  # an entry may be written as its path alone
                    entries[number] = entries[number] if isinstance(entries[number], dict) else {}
                    _resolve_places(entries[number], settled, ("path",))
        filler = _Filler(set(config.aws.secrets))
        values = filler.fill(written, "", "")
        return cls(config, values, filler.variables, _problems(config) + filler.problems)


def as_yaml(*documents: Any) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=120, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:  # CloudFormation refuses them
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def _resolve_places(written: dict[str, Any], resolved: dict[str, Any], keys: tuple[str, ...]) -> None:
    written.update({key: _escaped(resolved[key]) for key in keys if resolved[key]})


def _resolve_curation(written: dict[str, Any], resolved: dict[str, Any]) -> None:
    if files := resolved.get("decontaminate"):
        written["decontaminate"] = list(map(_escaped, files))
    if files := (resolved.get("blocklist") or {}).get("files"):
        written["blocklist"]["files"] = list(map(_escaped, files))
    if quality := resolved.get("quality"):
        _resolve_places(written["quality"], quality, ("model",))
        for kind in (kind for kind in ("good", "bad") if quality[kind]):
            entries = [{key: _escaped(value) for key, value in each.items() if value} for each in quality[kind]]
            written["quality"][kind] = entries


def _escaped(text: str) -> str:
    return re.sub(r"\$\{\w+\}", lambda match: f"${match[0]}", text)


class _Filler:
    """Expands `${VAR}`, but for values that are secret or use a variable that is known to be."""

    def __init__(self, secret_variables: set[str]) -> None:
        self._secret_variables = secret_variables
        self.variables: dict[str, str] = {}
        self.problems: list[str] = []

    def fill(self, value: Any, key: str, name: str) -> Any:
        if isinstance(value, dict):
            return {each: self.fill(item, f"{key}.{each}".lstrip("."), str(each)) for each, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item, f"{key}[{index}]", name) for index, item in enumerate(value)]
        if value is None or isinstance(value, bool):
            return value
        name = "" if key.startswith("aws.secrets.") else name  # an ARN only points at a secret
        expanded = expand(value, key)
        used = [variable for escaped, variable in VARIABLE.findall(str(value)) if not escaped]
        if secrets.hide(expanded, name) == expanded and self._secret_variables.isdisjoint(used):
            return _escaped(expanded) if isinstance(expanded, str) else expanded
        literal = VARIABLE.sub("", str(value))
        if not used or secrets.hide(literal) != literal:
            self.problems.append(f"{key} holds a secret in clear, and the config is copied. Give it as ${{VARIABLE}}.")
            return None
        self.variables |= dict.fromkeys(used, key)
        return value


def _problems(config: Config) -> list[str]:
    problems = launcher_problems(config)
    places = {f"sources[{number}].path": source.path for number, source in enumerate(config.sources)}
    places |= config.curation_places()
    problems += local_places(places | config.evaluate.places() | {"tokenizer.from": config.tokenizer.from_})
    problems += [
        f"curate.custom_filters has {name}, a file that jobs lack. Install it in the image, and give module:function."
        for name in dict.fromkeys(name for each in config.sources for name in config.curation_of(each).custom_filters)
        if "/" in name
    ]

    catalogs = {"catalog": config.catalog}
    addresses: dict[str, Any] = {"s3.endpoint_url": config.s3.endpoint_url, "sync.url": config.sync.url}
    for number, source in enumerate(config.sources):
        if source.iceberg and source.iceberg.catalog:
            catalogs[f"sources[{number}].iceberg.catalog"] = source.iceberg.catalog
        if source.kafka:
            servers = source.kafka.bootstrap_servers
            joined = servers if isinstance(servers, str) else ",".join(servers)
            addresses[f"sources[{number}].kafka.bootstrap_servers"] = joined
            addresses[f"sources[{number}].kafka.schema_registry"] = source.kafka.schema_registry
            addresses[f"sources[{number}].kafka.oauth.token_url"] = source.kafka.oauth and source.kafka.oauth.token_url
    for key, catalog in catalogs.items():
        addresses[f"{key}.uri"] = catalog.uri
        if catalog.type == "sqlite":
            problems.append(f"{key}.type is sqlite, a file on one machine. Set it to glue, postgres or rest.")

    tracking = config.mlflow.tracking_uri
    if not tracking or tracking.startswith("sqlite:"):
        problems.append("The MLflow registry is a SQLite file on one machine. Set mlflow.tracking_uri to a server.")
    addresses |= {"mlflow.tracking_uri": tracking, "spark.master": config.spark.master}
    if not _LOOPBACK.search(os.environ.get("AWS_ENDPOINT_URL", "")):  # an emulator runs its jobs on this machine
        problems += [
            f"{key} names this machine, and in a container would name the container. Give an address that jobs reach."
            for key, address in addresses.items()
            if _LOOPBACK.search(address or "")
        ]
    return problems
