"""Changing the absolute paths in stored values, when a home is adopted at a new place."""

import gzip
import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

from lakemill.storage.home import Home
from lakemill.storage.location import Location
from lakemill.storage.records import read_hint

_SQLITE = "sqlite:///"


class Relocation:
    """Maps old paths to new ones. Applying it twice is the same as once, so an adoption that was killed can go on."""

    def __init__(self, home: Home, old_roots: Iterable[str]) -> None:
        root = home.root.uri
        old_roots = {old.rstrip("/") for old in old_roots}
        self.roots = {*old_roots, root}
        moves = dict.fromkeys(old_roots, root)
        # A lake or a model beside the home may have moved with it. It is then still the same source or model.
        beside = set(_paths(home.config.plain())) - {root} if home.root.is_local else set()
        for old in old_roots:
            if old.startswith("/"):
                moves |= {posixpath.normpath(f"{old}/{posixpath.relpath(path, root)}"): path for path in beside}
        moves |= {path: path for path in (*beside, root)}
        self._moves = sorted(moves.items(), key=lambda move: -len(move[0]))

    def path(self, text: str) -> str:
        """Map a path, an s3:// URI or a file:// URI as Iceberg spells it. Any other text stays as it is."""
        if text.startswith(_SQLITE) and text.endswith("/mlflow/mlflow.db"):
            return _SQLITE + quote(self.path(unquote(text.removeprefix(_SQLITE))), safe="/ ")
        plain = text.removeprefix("file://")
        for old, new in self._moves:
            if plain == old or plain.startswith(f"{old}/"):
                scheme = "file://" if plain != text and new.startswith("/") else ""
                return scheme + new + plain[len(old) :]
        return text

    def quoted_uri(self, text: str) -> str:
        """Map a file:// URI that is percent-encoded, as MLflow spells it."""
        if not text.startswith("file://") or (moved := self.path(plain := unquote(text))) == plain:
            return self.path(text)
        return PurePosixPath(moved.removeprefix("file://")).as_uri() if moved.startswith("file://") else moved

    def prose(self, text: str) -> str:
        """Map the home's path wherever a text names a file in it, as a model card does its checkpoints."""
        roots = "|".join(map(re.escape, sorted(self.roots, key=len, reverse=True)))
        return re.sub(f"(?:{roots})(?=/)", lambda found: self.path(found[0]), text)

    def value(self, value: Any) -> Any:
        """Map every path in a JSON value, keys included."""
        if isinstance(value, str):
            return self.path(value)
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return value

    def rewrite(self, file: Location) -> None:
        """Map the paths in a JSON file. A damaged one is left for the checks that follow to find."""
        stored = read_hint(file, object)
        if (moved := self.value(stored)) != stored:
            data = json.dumps(moved).encode()
            file.write_bytes(gzip.compress(data, 3) if file.name.endswith(".gz") else data)


def _paths(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.startswith("/") and value.rstrip("/"):
        yield value.rstrip("/")
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths(item)
