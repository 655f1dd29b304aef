"""Content ids: short, stable hashes of JSON values and of files."""

import hashlib
import json
from pathlib import Path
from typing import Any

_LENGTH = 32


def digest(value: Any) -> str:
    """Hash a JSON value. The order of a mapping's keys does not matter."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(canonical.encode()).hexdigest()[:_LENGTH]


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_LENGTH]
