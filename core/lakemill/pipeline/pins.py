"""What `prepare` fixed for each stage of a run.

A small pin is the file RUN/pins/STAGE.json. The large values of a pin, such as a lake's listing, are stored once for
all runs, as pins/DIGEST.json.gz beside `runs`. The run then has only RUN/pins/STAGE.shared.json, which names them.
"""

import gzip
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from lakemill.pipeline.runs import Run
from lakemill.storage import Location
from lakemill.storage.artifacts import Record
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.location import FileInfo
from lakemill.storage.records import DamagedFile, read_hint, read_record

PinT = TypeVar("PinT")

_SHARING = ".shared.json"
_LARGE_BYTES = 1000
_FEW_KEYS = 16  # a mapping with no more is split by key, so that a change in one value leaves the others shared


class _Split(Record):
    """A JSON value whose large parts lie elsewhere. At most one of the fields is set."""

    value: Any = None
    shared: str | None = None  # the digest of the value
    by_key: dict[str, "_Split"] | None = None

    def digests(self) -> Iterator[str]:
        if self.shared:
            yield self.shared
        for part in (self.by_key or {}).values():
            yield from part.digests()


def shared_folder(home: Home) -> Location:
    return home.pipeline / "pins"


def write_pins(run: Run, pins: dict[str, Any]) -> None:
    """Store each stage's pin, given as JSON values, in place of those that an earlier use of the run's id left."""
    (run.folder / "pins").delete()
    for stage, pin in pins.items():
        split = _split(run.home, pin)
        if any(split.digests()):
            _file(run, stage, _SHARING).write_bytes(split.model_dump_json(exclude_defaults=True).encode())
        elif pin is not None:
            _file(run, stage).write_json(pin)


def read_pin(run: Run, stage: str, pin_format: TypeAdapter[PinT]) -> PinT:
    """Read one stage's pin, given its `Stage.pin_format`. Raises DamagedFile if the pin is damaged or missing."""
    pin, state = None, "damaged"
    if (file := _file(run, stage, _SHARING)).exists():
        pin = _joined(run.home, read_record(file, _Split))
    elif (file := _file(run, stage)).exists():
        pin = read_record(file, object)
    else:
        state = "missing"  # unless the stage pins nothing
    try:
        return pin_format.validate_python(pin)
    except ValidationError:
        raise DamagedFile.at(file, state) from None


def delete_pin(home: Home, name: str) -> None:
    """Delete one pin of every run, and the shared values that no other pin names. The caller holds every lease."""
    for info in list(home.runs.walk()):
        if info.uri.endswith((f"/pins/{name}.json", f"/pins/{name}{_SHARING}")):
            home.locate(info.uri).delete()
    for info in unused_shared_files(home, []):
        home.locate(info.uri).delete()


def unused_shared_files(home: Home, going: list[Run]) -> list[FileInfo]:
    """List the shared values that no run names, but for the `going` ones. The caller holds the lease of `prepare`."""
    stored, used = list(shared_folder(home).walk()), set()
    ignored = {run.folder.uri for run in going}
    for info in home.runs.walk() if stored else ():
        if info.uri.endswith(_SHARING) and info.uri.rpartition("/pins/")[0] not in ignored:
            split = read_hint(home.locate(info.uri), _Split) or _Split()  # a damaged one is of no use to its run
            used |= {_shared_file(home, name).uri for name in split.digests()}
    return [info for info in stored if info.uri not in used]


def _split(home: Home, value: Any) -> _Split:
    text = json.dumps(value, separators=(",", ":"))
    if len(text) < _LARGE_BYTES:
        return _Split(value=value)
    if isinstance(value, dict) and len(value) <= _FEW_KEYS:
        return _Split(by_key={key: _split(home, each) for key, each in value.items()})
    file, data = _shared_file(home, name := digest(value)), gzip.compress(text.encode(), 3, mtime=0)
    with suppress(FileNotFoundError):
        if file.read_bytes() == data:  # so a damaged file is written again
            return _Split(shared=name)
    file.write_bytes(data)
    return _Split(shared=name)


def _joined(home: Home, split: _Split) -> Any:
    if split.shared:
        return read_record(_shared_file(home, split.shared), object)
    if split.by_key:
        return {key: _joined(home, part) for key, part in split.by_key.items()}
    return split.value


def _file(run: Run, stage: str, suffix: str = ".json") -> Location:
    return run.folder / "pins" / f"{stage}{suffix}"


def _shared_file(home: Home, name: str) -> Location:
    return shared_folder(home) / f"{name}.json.gz"
