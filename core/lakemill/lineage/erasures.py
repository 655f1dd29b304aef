"""The audit records of erasures, which hold no text and no key, and what they keep out of later runs."""

import hashlib
from dataclasses import dataclass
from datetime import datetime

from lakemill.errors import UsageError
from lakemill.lineage.documents import DocumentRow, RejectRow, Unchecked
from lakemill.storage import Location
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home
from lakemill.storage.records import read_hint, read_record

REMOVED = "[removed by lakemill erase]"  # stands where erased text was quoted
ERASED = "erased"  # the reason of an erased row in `rejects`


@dataclass(frozen=True)
class Selector:
    """The option of `erase` that chooses the documents, with its value."""

    kind: str  # doc, origin, contains or where
    value: str


class ErasedRow(Record):
    """An erased row as the audit record keeps it: with a hash in place of its key."""

    source: str
    origin: str
    doc_id: str | None = None  # None for a rejected row
    key_hash: str | None = None

    def goes_by(self, name: str) -> bool:
        return name in (self.doc_id, self.origin) or self.key_hash == hashed_key(self.source, name)


class Erasure(Record):
    """An erasure's audit record. It is stored first, with all that is needed to finish after a crash."""

    id: str
    started: datetime
    finished: datetime | None = None
    by: str
    reason: str = ""
    selector: str  # which option chose the rows, but not its value
    rows: list[ErasedRow]
    keys: list[str]  # those that are blocked, as `hashed_key` gives them
    affected_models: list[int] = []
    unchecked: list[Unchecked] = []  # those of the affected versions whose reading could not be replayed
    has_spare: bool = False  # a second copy was written, so its absence is damage

    @property
    def doc_ids(self) -> set[str]:
        return {row.doc_id for row in self.rows if row.doc_id}


@dataclass(frozen=True)
class Selection:
    """The rows that an erasure is to remove."""

    documents: list[DocumentRow]  # every copy of each chosen text
    rejects: list[RejectRow]
    blocked_keys: list[str]  # as `hashed_key` gives them

    @classmethod
    def of(cls, erasure: Erasure) -> "Selection":
        """Recover the selection of an erasure that was cut short. Its keys were never stored."""
        documents = [
            DocumentRow(doc_id=row.doc_id, key=None, origin=row.origin, source=row.source)
            for row in erasure.rows
            if row.doc_id
        ]
        rejects = [RejectRow(source=row.source, origin=row.origin) for row in erasure.rows if not row.doc_id]
        return cls(documents, rejects, erasure.keys)

    def __bool__(self) -> bool:
        return bool(self.documents or self.rejects)

    @property
    def doc_ids(self) -> set[str]:
        return {row.doc_id for row in self.documents}

    def audit_rows(self) -> list[ErasedRow]:
        documents = [
            ErasedRow(
                source=row.source,
                origin=row.origin,
                doc_id=row.doc_id,
                key_hash=None if row.key is None else hashed_key(row.source, row.key),
            )
            for row in self.documents
        ]
        return documents + [ErasedRow(source=row.source, origin=row.origin) for row in self.rejects]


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


def _folders(home: Home) -> tuple[Location, Location]:
    return home.pipeline / "erasures", home.pipeline / "erasure-spares"


def erasure_files(home: Home, erasure_id: str) -> list[Location]:
    """Name an erasure's record and its spare copy: nothing else could give a lost blocklist back."""
    return [folder / f"{erasure_id}.json" for folder in _folders(home)]


def stored_erasure_ids(home: Home) -> set[str]:
    names = (file.name for folder in _folders(home) for file in folder.children())
    return {name.removesuffix(".json") for name in names if name.endswith(".json")}


def read_erasures(home: Home) -> list[Erasure]:
    """Read the audit records, oldest first."""
    stored = [_read(*erasure_files(home, each)) for each in stored_erasure_ids(home)]
    return sorted(stored, key=lambda erasure: (erasure.started, erasure.id))


def _read(record: Location, spare: Location) -> Erasure:
    return read_hint(record, Erasure) or read_hint(spare, Erasure) or read_record(record, Erasure)


def write_erasure(home: Home, erasure: Erasure) -> None:
    """Write the record, and then its spare. No crash leaves a spare without a record, or a claim without a spare."""
    record, spare = erasure_files(home, erasure.id)
    claiming = erasure.model_copy(update={"has_spare": True}).model_dump_json(indent=1).encode()
    if not record.exists():
        record.write_bytes(erasure.model_copy(update={"has_spare": False}).model_dump_json(indent=1).encode())
    spare.write_bytes(claiming)
    record.write_bytes(claiming)


def write_missing_spares(home: Home) -> None:
    """Give a spare to each record that the first release wrote."""
    for erasure in read_erasures(home):
        if not erasure.has_spare:
            write_erasure(home, erasure)


def finished_erasures(home: Home) -> list[str]:
    """Return the ids of all erasures, or refuse if one is half done, since no stage may run then."""
    stored = read_erasures(home)
    if unfinished := [erasure.id for erasure in stored if erasure.finished is None]:
        raise UsageError(f"Erasure {unfinished[0]} was cut short. Complete it with: lakemill erase --yes")
    return [erasure.id for erasure in stored]
