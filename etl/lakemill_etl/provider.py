"""What this package offers core. Each method imports what it needs, so that a command pays only for its own."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from lakemill.config.sources import Ingest, Source
from lakemill.lineage.breakdown import FieldValues
from lakemill.lineage.documents import DocumentName, DocumentTrace, SourceAndId
from lakemill.providers.etl import (
    Etl,
    HealthCheck,
    Merged,
    PreviewedDocument,
    PreviewedReject,
    RowCounts,
    TableEraser,
    TableHistory,
)
from lakemill.storage import Location
from lakemill.storage.artifacts import Shard
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome
from lakemill.storage.problems import Problem, Survey
from lakemill.storage.relocation import Relocation
from lakemill_etl.maintenance import health


class EtlProvider(Etl):
    def describe_java(self) -> str:
        return health.java()

    def health_checks(self, home: Home) -> list[HealthCheck]:
        return health.checks(home)

    def kafka_lag(self, home: Home) -> dict[str, int]:
        return health.lag(home)

    def preview(self, file: Location, source: Source) -> Iterator[PreviewedDocument | PreviewedReject]:
        from lakemill_etl.readers.rows import ReadOptions
        from lakemill_etl.report.inspection import preview

        return preview(file, ReadOptions.of(source, Ingest()))

    def read_documents(self, home: Home, source: Source) -> Iterator[PreviewedDocument | PreviewedReject]:
        from lakemill_etl.ingestion.side_files import read_documents

        return read_documents(home, source)

    def read_records(self, file: Location) -> Iterator[tuple[int, dict[str, Any]]]:
        from lakemill_etl.ingestion.side_files import read_records

        return read_records(file)

    def held_out_files(self, home: Home) -> list[str]:
        from lakemill_etl.curation.split.assignment import VALIDATION
        from lakemill_etl.tables.store import existing_table

        found = existing_table(home, "curated")
        return [part.uri for part in found[0].parts(found[1]) if part.partition[1] == VALIDATION] if found else []

    def dump(self, home: Home, table: str) -> Iterator[dict[str, Any]]:
        from lakemill_etl.report.dumping import dump

        return dump(home, table)

    def stream(self, home: Home) -> RowCounts:
        from lakemill_etl.streaming.service import stream

        return stream(home)

    def data_report(self, home: Home, outcomes: Mapping[str, Outcome]) -> str:
        from lakemill_etl.report.page import render

        return render(home, outcomes)

    def write_data_report(self, home: Home) -> Location:
        from lakemill_etl.report.page import write_latest

        return write_latest(home)

    def table_history(self, home: Home) -> TableHistory:
        from lakemill_etl.maintenance.expiry import table_history

        return table_history(home)

    def merge_small_files(self, home: Home, *, brief: bool) -> Merged:
        from lakemill_etl.maintenance.compaction import merge_small_files

        return merge_small_files(home, brief=brief)

    def expire_snapshots(self, home: Home, keep: Collection[int], dry_run: bool, *, wait: bool) -> int:
        from lakemill_etl.maintenance.expiry import expire

        return expire(home, set(keep), dry_run, wait=wait)

    def table_problems(self, survey: Survey) -> Iterator[Problem]:
        from lakemill_etl.integrity.checks import problems

        return problems(survey)

    def former_roots(self, home: Home) -> set[str]:
        from lakemill_etl.integrity.relocating import former_roots

        return former_roots(home)

    def relocate_tables(self, home: Home, relocation: Relocation) -> None:
        from lakemill_etl.integrity.relocating import relocate

        relocate(home, relocation)

    def trace_document(self, home: Home, name: str) -> DocumentTrace:
        from lakemill_etl.lineage.fates import trace_document
        from lakemill_etl.lineage.search import beside_upkeep

        return beside_upkeep(lambda: trace_document(home, name))

    def name_documents(
        self, home: Home, snapshot_id: int | None, wanted: Collection[SourceAndId]
    ) -> dict[SourceAndId, DocumentName]:
        from lakemill_etl.lineage.naming import name_documents
        from lakemill_etl.lineage.search import beside_upkeep

        return beside_upkeep(lambda: name_documents(home, snapshot_id, wanted))

    def field_values(
        self, home: Home, snapshot_id: int | None, shards: Sequence[Shard], fields: Sequence[str], most: int | None
    ) -> dict[str, FieldValues]:
        from lakemill_etl.lineage.search import beside_upkeep
        from lakemill_etl.lineage.values import field_values

        return beside_upkeep(lambda: field_values(home, snapshot_id, shards, fields, most))

    def eraser(self, home: Home) -> TableEraser:
        from lakemill_etl.erasure.eraser import IcebergEraser

        return IcebergEraser(home)
