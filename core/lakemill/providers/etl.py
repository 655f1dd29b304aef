"""What core asks of the `etl` package: everything that reads or changes the tables."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NotRequired, Protocol, TypedDict

from lakemill.config.sources import Source
from lakemill.lineage.breakdown import FieldValues
from lakemill.lineage.documents import DocumentName, DocumentRow, DocumentTrace, SourceAndId
from lakemill.lineage.erasures import Erasure, Selection, Selector
from lakemill.storage import Location
from lakemill.storage.artifacts import Record, Shard
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome
from lakemill.storage.problems import Problem, Survey
from lakemill.storage.relocation import Relocation


@dataclass(frozen=True)
class HealthCheck:
    name: str
    run: Callable[[], str]  # describes what it found, or raises


class RowCounts(Record):
    read: int
    accepted: int
    rejected: int
    not_matching: int = 0


class PreviewedDocument(TypedDict):
    doc_id: str
    key: str | None
    origin: str
    text: str
    metadata: NotRequired[dict[str, Any]]
    messages: NotRequired[list[dict[str, str]]]  # of a conversation


class PreviewedReject(TypedDict):
    origin: str
    reason: str
    detail: str


@dataclass(frozen=True)
class NearDuplicates:
    rows: list[DocumentRow]
    only_of_first: int | None  # if the documents were too many to compare all, how many were compared


@dataclass(frozen=True)
class TableHistory:
    commits: int  # how many snapshots the tables have ever had
    snapshots: frozenset[int]  # those that have not expired


@dataclass(frozen=True)
class Merged:
    files: int = 0  # the small ones that were replaced
    written_bytes: int = 0


class TableEraser(Protocol):
    """The tables' part in an erasure."""

    @abstractmethod
    def writers_lease(self) -> AbstractContextManager[object]:
        """Keep every other writer, such as `stream`, waiting for the length of the block."""

    @abstractmethod
    def select(self, selector: Selector) -> Selection:
        """Find every copy of the chosen documents, in any snapshot and in shards that have outlived theirs."""

    @abstractmethod
    def near_duplicates(self, doc_ids: Collection[str]) -> NearDuplicates:
        """Find the other documents in `raw` that closely resemble these."""

    @abstractmethod
    def remove(self, erasure: Erasure, searched: Sequence[str]) -> None:
        """Remove quotations of the documents and of the `searched` texts from logs, and then the rows themselves."""


class Etl(Protocol):
    @abstractmethod
    def describe_java(self) -> str:
        """Say which Java Spark would use, or raise if there is none."""

    @abstractmethod
    def health_checks(self, home: Home) -> list[HealthCheck]:
        """List the checks of Java, the catalog and each source. None starts Spark or changes anything."""

    @abstractmethod
    def kafka_lag(self, home: Home) -> dict[str, int]:
        """Count, for each Kafka source, the offsets that its topic has beyond those committed."""

    @abstractmethod
    def preview(self, file: Location, source: Source) -> Iterator[PreviewedDocument | PreviewedReject]:
        """Read one file as ingestion would read it for `source`."""

    @abstractmethod
    def read_documents(self, home: Home, source: Source) -> Iterator[PreviewedDocument | PreviewedReject]:
        """Read all the files of a source with a path, and store nothing. A file that is skipped gives a reject."""

    @abstractmethod
    def read_records(self, file: Location) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row of a user's file, after its line or row number. Raises UsageError at the first bad one."""

    @abstractmethod
    def held_out_files(self, home: Home) -> list[str]:
        """List the files of `curated` that hold the held-out documents now. There is none before the first curation."""

    @abstractmethod
    def dump(self, home: Home, table: str) -> Iterator[dict[str, Any]]:
        """Yield a table's rows, each with the table's own columns."""

    @abstractmethod
    def stream(self, home: Home) -> RowCounts:
        """Ingest the Kafka sources until SIGTERM or SIGINT."""

    @abstractmethod
    def data_report(self, home: Home, outcomes: Mapping[str, Outcome]) -> str:
        """Render the HTML data report of a run, from its outcomes by stage."""

    @abstractmethod
    def write_data_report(self, home: Home) -> Location:
        """Store the data report of the newest run that got through curation."""

    @abstractmethod
    def table_history(self, home: Home) -> TableHistory:
        """Tell from the tables' metadata alone how many commits they have had, and which snapshots are left."""

    @abstractmethod
    def merge_small_files(self, home: Home, *, brief: bool) -> Merged:
        """Merge the small files of lake sources. No stage may be writing.

        A `brief` merge leaves most of a long backlog for later, and raises LeaseTaken rather than wait for `stream`.
        """

    @abstractmethod
    def expire_snapshots(self, home: Home, keep: Collection[int], dry_run: bool, *, wait: bool) -> int:
        """Keep the current snapshots and those in `keep`, and return the bytes freed. No stage may be writing.

        Unless it may `wait`, it raises LeaseTaken while `stream` is committing.
        """

    @abstractmethod
    def table_problems(self, survey: Survey) -> Iterator[Problem]:
        """Check the catalog, the tables and the ledgers against their files."""

    @abstractmethod
    def former_roots(self, home: Home) -> set[str]:
        """Say where the tables' metadata has the home, which may have moved since."""

    @abstractmethod
    def relocate_tables(self, home: Home, relocation: Relocation) -> None:
        """Point the tables' metadata, and the catalog, to the home's new place."""

    @abstractmethod
    def trace_document(self, home: Home, name: str) -> DocumentTrace:
        """Tell what became of the document that has this doc_id, key or origin."""

    @abstractmethod
    def name_documents(
        self, home: Home, snapshot_id: int | None, wanted: Collection[SourceAndId]
    ) -> dict[SourceAndId, DocumentName]:
        """Find the keys and origins that documents had in a snapshot of `curated`."""

    @abstractmethod
    def field_values(
        self, home: Home, snapshot_id: int | None, shards: Sequence[Shard], fields: Sequence[str], most: int | None
    ) -> dict[str, FieldValues]:
        """Find the metadata of the shards' documents. A field with over `most` values is left out."""

    @abstractmethod
    def eraser(self, home: Home) -> TableEraser:
        """Open the tables for an erasure, or refuse if there are none or they belong to another home."""
