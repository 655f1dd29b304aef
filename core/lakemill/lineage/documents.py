"""What lineage and erasure say of single documents. The `etl` package fills these records in from the tables."""

from collections.abc import Callable, Collection
from typing import Any, Literal

from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home

SourceAndId = tuple[str, str]  # a source's name and a doc_id
Fate = Literal[
    "trained",
    "in_dataset",
    "held_out",
    "ingested",
    "duplicate",
    "filtered",
    "replaced",
    "rejected",
    "erased",
    "skipped",
]


class DocumentRow(Record):
    """A row of `raw`, by the columns that name it."""

    doc_id: str
    key: str | None
    origin: str
    source: str


class RejectRow(Record):
    """A row of `rejects`, by the columns that name it."""

    source: str
    origin: str


class DocumentName(Record):
    """What people call a document that the shards know only by id."""

    key: str | None = None
    origin: str
    erased: bool = False
    metadata: dict[str, Any] = {}


# Given a home, a snapshot of `curated` and some documents, returns the names of those that it can find.
DocumentNamer = Callable[[Home, int | None, Collection[SourceAndId]], dict[SourceAndId, DocumentName]]


class Appearance(Record):
    """One row that a source gave, and what became of it."""

    doc_id: str | None = None
    key: str | None = None
    source: str
    origin: str
    fate: Fate
    reason: str | None = None
    duplicate_of: str | None = None
    file_deleted: bool = False  # its file has left the lake, and the source's `on_delete` keeps it
    scores: dict[str, float] = {}  # by the last curation: `quality`, if a quality filter scored it
    removed_bytes: int = 0  # of its text, as boilerplate or by `filters: fineweb`
    metadata: dict[str, Any] = {}


class Consumer(Record):
    """A version that read a document, itself or through an ancestor."""

    version: int
    steps: list[int]  # its own; none if it only inherits
    inherited_from: list[int]  # the ancestors that consumed the document, nearest first


class Unchecked(Record):
    """A version whose reading cannot be replayed. It counts as having read every document."""

    version: int
    reason: str


class Membership(Record):
    """A version whose shards held a document, whether or not a step read it."""

    version: int
    split: str


class DocumentTrace(Appearance):
    """The answer of `trace doc`."""

    models: list[Consumer]  # of any of the rows, and the unchecked versions
    unchecked: list[Unchecked] = []
    variants: list[str] = []  # that read any of the rows
    datasets: list[Membership]
    others: list[Appearance]  # further rows with that id, key or origin
