"""Content ids: short, stable hashes of JSON values and of files."""

import hashlib
import json
from pathlib import Path
from typing import Any

from lakemill.storage.location import Location

_LENGTH = 32


def digest(value: Any) -> str:
    """Hash a JSON value. The order of a mapping's keys does not matter."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(canonical.encode()).hexdigest()[:_LENGTH]


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_LENGTH]


def stream_digest(file: Location) -> str:
    """Hash a file as `file_digest` does, without keeping a copy of it if it is remote."""
    whole = hashlib.sha256()
    with file.open() as stream:
        while block := stream.read(1 << 22):
            whole.update(block)
    return whole.hexdigest()[:_LENGTH]
