"""The results of cached stages, found by fingerprint and published by manifest."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from lakemill.storage import Location
from lakemill.storage.artifacts import Record
from lakemill.storage.hashing import digest
from lakemill.storage.outcome import Outcome
from lakemill.storage.records import read_hint

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"


class Manifest(Record):
    """A finished result. It is written last, so that finding it means that the result is whole."""

    run_id: str
    identity: dict[str, Any]
    work: str
    outcome: Outcome


class CacheEntry:
    """One fingerprint's place in a stage's cache: its manifest, beside the work folder that holds the attempts."""

    def __init__(self, stage: Location, version: int, identity: dict[str, Any], forced_by: str | None) -> None:
        self.identity = json.loads(json.dumps({"stage": f"{stage.name} {version}", **identity}))
        fingerprint = digest(self.identity)
        # Forced work gets a folder and an id of its own: models may still refer to the earlier result.
        suffix = f"-{digest(forced_by)[:8]}" if forced_by is not None else ""
        self.work = stage / fingerprint / f"work{suffix}"
        self.work_id = fingerprint + suffix
        self._forced = bool(suffix)
        self._manifest = stage / fingerprint / MANIFEST
        self._latest = stage / "latest.json"

    def find(self) -> Manifest | None:
        manifest = read_manifest(self._manifest)
        return None if manifest and self._forced and manifest.work != self.work.uri else manifest

    def publish(self, run_id: str, outcome: Outcome) -> None:
        manifest = Manifest(run_id=run_id, identity=self.identity, work=self.work.uri, outcome=outcome)
        write_manifest(self._manifest, manifest)

    def mark_latest(self) -> None:
        self._latest.write_json(self.identity)

    def changed_inputs(self) -> list[str]:
        """List the dotted names of the inputs that differ from the last result's."""
        latest = read_hint(self._latest, dict[str, Any])
        return list(_differences(latest, self.identity, "")) if latest else []


def write_manifest(file: Location, manifest: Manifest) -> None:
    file.write_bytes(manifest.model_dump_json(indent=1).encode())


def read_manifest(file: Location) -> Manifest | None:
    try:
        return Manifest.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        log.warning("%s is damaged, so its stage runs again.", file)
        return None


def _differences(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in sorted(old.keys() | new.keys()):
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        yield key.lstrip(".")
