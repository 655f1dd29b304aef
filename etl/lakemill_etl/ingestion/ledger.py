"""Each source's ingestion progress. A property of `raw` points to it, so it commits together with the rows."""

import gzip
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Literal

from pyiceberg.table import Table

from lakemill.storage.artifacts import Record
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.leases import Lease
from lakemill.storage.records import read_record
from lakemill_etl.ingestion.result import Landed
from lakemill_etl.tables.parts import PartFile
from lakemill_etl.tables.store import Tables, existing_table, retrying

PREFIX = "lakemill.source."
_GENERATION = "lakemill.generation"  # a property of `curated`: the generation that new rows of `raw` get


Versions = dict[str, str]  # by the name of a file


class InputProgress(Record):
    """How far one input, a file or a topic's partition, has been read, and what it has given."""

    digest: str = ""  # changes when its accepted rows do
    metadata_digest: str = ""  # files: changes when their metadata does
    generation: int = 0  # the generation of its newest rows
    accepted: int = 0
    text_bytes: int = 0
    version: str = ""  # files: names the file's version and the settings that it was read with
    not_matching: int = 0  # files: the rows that `where` left out
    has_field: bool = False  # files: its documents came from the text field
    columns: list[str] = []  # which of the columns that the settings name its rows have had
    skipped: int = 0  # files: how many of its parts were not read, such as an archive's images
    skipped_parts: list[str] = []  # the first of them
    offset: int = 0  # partitions: the next offset to read
    last: tuple[int, str] | None = None  # partitions: the offset and digest of the last message read
    ages: dict[int, int] = {}  # partitions that are being read again: the last offset of each earlier generation


class Compacted(Record):
    """Files of a Delta table that have not been read, since earlier ones that were hold the same rows."""

    inputs: Versions = {}
    files: Versions = {}


class Ledger(Record):
    """One source's ingestion progress: what has been read of each input, and where its rejects are."""

    kind: Literal["files", "kafka"] = "files"
    place: str = ""  # the source's path, table or topic
    reading: str = ""  # topics: a digest of the read settings
    epoch: int = 1  # topics: one more each time the topic is recreated
    inputs: dict[str, InputProgress] = {}
    holds: dict[str, list[str]] = {}  # files: the inputs that have rows in each table file
    rejects: list[PartFile] = []  # what the `rejects` table is to hold for this source
    vanished: list[str] = []  # files: the inputs that the lake no longer has, and whose rows stay
    tables: dict[str, int] = {}  # files: the version that was read of each Delta table, by its folder
    compacted: dict[str, Compacted] = {}  # files: by a table's partition

    @property
    def accepted(self) -> int:
        return sum(item.accepted for item in self.inputs.values())

    @property
    def content_id(self) -> str:
        return digest(
            {
                name: [item.digest, item.generation, *filter(None, [item.metadata_digest])]
                for name, item in self.inputs.items()
                if item.accepted
            }
        )


def pointer(raw: Table | None, source: str) -> str | None:
    return raw.properties.get(PREFIX + source) if raw else None


def read_ledger(tables: Tables, raw: Table | None, source: str) -> Ledger:
    if (uri := pointer(raw, source)) is None:
        return Ledger()
    return read_record(tables.home.locate(uri), Ledger)


def stored_ledger(home: Home, source: str) -> Ledger:
    found = existing_table(home, "raw")
    return read_ledger(*found, source) if found else Ledger()


def writers_lease(tables: Tables, *, wait: bool = True) -> AbstractContextManager[Lease]:
    """The lease that commits are made under. `stream` holds it while it writes their files too."""
    return tables.writers_lease(wait=wait)


def commit_source(
    tables: Tables,
    raw: Table,
    source: str,
    ledger: Ledger,
    add: Iterable[PartFile],
    remove: Iterable[PartFile],
    writer: str,
) -> None:
    file = tables.folder("raw") / "metadata" / f"ledger-{uuid.uuid4().hex}.json.gz"
    file.write_bytes(gzip.compress(ledger.model_dump_json(exclude_defaults=True).encode(), 3))
    tables.commit(raw, add, remove, {PREFIX + source: file.uri}, {"lakemill.writer": writer})


def settle_rejects(tables: Tables, source: str) -> None:
    """Make `rejects` hold what the ledger says. Two tables cannot commit together, so this follows every commit."""

    def attempt() -> None:
        rejects = tables.load("rejects")  # before the ledger, so that a newer settlement makes this one conflict
        wanted = {part.uri: part for part in read_ledger(tables, tables.find("raw"), source).rejects}
        held = {part.uri: part for part in tables.parts(rejects) if part.partition[0] == source}
        if wanted.keys() != held.keys():
            add = [part for uri, part in wanted.items() if uri not in held]
            remove = [part for uri, part in held.items() if uri not in wanted]
            tables.commit(rejects, add, remove, summary={"lakemill.writer": "rejects"})

    with writers_lease(tables):  # without it, `gc` or `stream` may delete the ledger as it is being read
        retrying(attempt)


def current_generation(tables: Tables) -> int:
    curated = tables.find("curated")
    return int(curated.properties.get(_GENERATION, 1)) if curated else 1


def generation_after(curated: Table, seen: int) -> dict[str, str]:
    """Return the property that starts a new generation of rows, given the newest one that a curation has read."""
    return {_GENERATION: str(max(seen + 1, int(curated.properties.get(_GENERATION, 1))))}


def landed(raw: Table, ledger: Ledger) -> Landed:
    inputs = ledger.inputs.values()
    return Landed(
        content_id=ledger.content_id,
        snapshot_id=raw.metadata.current_snapshot_id,
        accepted=ledger.accepted,
        text_bytes=sum(item.text_bytes for item in inputs),
        not_matching=sum(item.not_matching for item in inputs),
        generation=max((item.generation for item in inputs), default=0),
    )
