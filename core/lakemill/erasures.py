"""The audit records of erasures, which hold no text and no key, and what they keep out of later runs."""

import hashlib
from dataclasses import dataclass
from datetime import datetime

from lakemill.artifacts import Record
from lakemill.errors import UsageError
from lakemill.home import Home
from lakemill.storage import Location

ERASED = "erased"  # the reason in `rejects`, and the tag on an affected version


@dataclass(frozen=True)
class Selector:
    kind: str  # doc, origin or contains
    value: str


class ErasedRow(Record):
    source: str
    origin: str
    doc_id: str | None = None  # None for a rejected row
    key_hash: str | None = None

    def goes_by(self, name: str) -> bool:
        return name in (self.doc_id, self.origin) or self.key_hash == hashed_key(self.source, name)


class Erasure(Record):
    """Stored before anything is removed, with all that is needed to finish after a crash."""

    id: str
    started: datetime
    finished: datetime | None = None
    by: str
    reason: str = ""
    selector: str  # which option chose the rows, but not its value
    rows: list[ErasedRow]
    keys: list[str]  # those that are blocked, as `hashed_key` gives them
    affected_models: list[int] = []

    @property
    def doc_ids(self) -> set[str]:
        return {row.doc_id for row in self.rows if row.doc_id}


@dataclass(frozen=True)
class Blocklist:
    """What one source may not bring in again. It is false when it is empty."""

    source: str = ""
    doc_ids: frozenset[str] = frozenset()
    keys: frozenset[str] = frozenset()

    @classmethod
    def read(cls, home: Home, source: str) -> "Blocklist":
        stored = read_erasures(home)
        doc_ids = frozenset(doc_id for erasure in stored for doc_id in erasure.doc_ids)
        return cls(source, doc_ids, frozenset(key for erasure in stored for key in erasure.keys))

    def __bool__(self) -> bool:
        return bool(self.doc_ids or self.keys)

    def blocks(self, doc_id: str, key: str | None) -> bool:
        return doc_id in self.doc_ids or (key is not None and hashed_key(self.source, key) in self.keys)


def hashed_key(source: str, key: str) -> str:
    return hashlib.sha256(f"{source}\0{key}".encode(errors="surrogatepass")).hexdigest()[:32]


def _folder(home: Home) -> Location:
    return home.pipeline / "erasures"


def read_erasures(home: Home) -> list[Erasure]:
    """Oldest first."""
    stored = [Erasure.model_validate_json(file.read_bytes()) for file in _folder(home).children()]
    return sorted(stored, key=lambda erasure: erasure.started)


def write_erasure(home: Home, erasure: Erasure) -> None:
    (_folder(home) / f"{erasure.id}.json").write_bytes(erasure.model_dump_json(indent=1).encode())


def finished_erasures(home: Home) -> list[str]:
    """Their ids. No stage may run while one is half done."""
    stored = read_erasures(home)
    if unfinished := [erasure.id for erasure in stored if erasure.finished is None]:
        raise UsageError(f"Erasure {unfinished[0]} was cut short. Complete it with: lakemill erase --yes")
    return [erasure.id for erasure in stored]
