"""The result of the `curate` stage, with what only ETL needs of it, and the documents that it names."""

from typing import ClassVar

from lakemill.errors import LakemillError
from lakemill.storage.artifacts import Curated, InUse
from lakemill.storage.home import Home
from lakemill_etl.curation.dataset import ALL_IDS, CuratedSlice
from lakemill_etl.curation.findings import Findings
from lakemill_etl.curation.quality.stored import AppliedQuality
from lakemill_etl.tables.store import Tables


class CurationResult(Curated):
    internal: ClassVar[tuple[str, ...]] = (
        *Curated.internal,
        "dropped_snapshot_id",
        "releases",
        "text_bytes",
        "findings",
        "edition",
    )

    dropped_snapshot_id: int | None = None
    releases: int = 0  # as in the split's history, after this curation
    text_bytes: dict[str, dict[str, int]] = {}  # by source, then split
    findings: Findings = Findings()
    edition: int = 1  # of the rules that made it
    quality: list[AppliedQuality] = []
    boilerplate_bytes: int = 0  # cut from the kept documents
    warnings: list[str] = []

    def in_use(self) -> InUse:
        return super().in_use() | InUse.of(snapshots=[self.dropped_snapshot_id])


def curated_documents(home: Home, result: CurationResult) -> list[CuratedSlice]:
    """List what a curation kept, by source and split."""
    if result.snapshot_id is None:
        return []
    tables = Tables(home)
    curated = tables.load("curated")
    if not curated.snapshot_by_id(result.snapshot_id):
        raise LakemillError(f"The snapshot of {result.table} that this run curated has expired. Start a new run.")
    parts = tables.parts(curated, result.snapshot_id)
    return [
        CuratedSlice(
            source,
            split,
            size,
            [(home.locate(p.uri), p.id_range or ALL_IDS) for p in parts if p.partition == (source, split)],
            is_chat=source in home.config.chat_sources,
        )
        for source, splits in sorted(result.text_bytes.items())
        for split, size in sorted(splits.items())
    ]
