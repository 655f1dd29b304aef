"""The results of the two ingest stages: what users see of them, and what they tell curation."""

from typing import ClassVar

from lakemill.storage.artifacts import Artifact, InUse, Record
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome
from lakemill.storage.records import read_hint
from lakemill.wording import counted


class Landed(Record):
    """One source's rows in `raw`, as an ingest stage left them."""

    content_id: str
    snapshot_id: int | None
    accepted: int
    text_bytes: int
    generation: int  # the newest among its rows
    not_matching: int = 0  # files and tables: the rows that `where` left out
    ends: dict[str, int] | None = None  # topics: each input's next offset, since `stream` may have added more rows
    offsets: dict[str, int] | None = None  # topics: the same, by partition


class Ingested(Artifact):
    """The counts are of this run's rows. `sources` describes all the rows so far."""

    internal: ClassVar[tuple[str, ...]] = ("sources",)

    read: int
    accepted: int
    rejected: int
    not_matching: int = 0  # left out by `where`
    reasons: dict[str, int]
    sources: dict[str, Landed]
    new_data: bool = False  # the rows differ from when this stage last ended, whoever committed them since
    warnings: list[str] = []  # what was guessed, or may have been missed

    def in_use(self) -> InUse:
        return InUse.of(snapshots=(source.snapshot_id for source in self.sources.values()))


class LakeIngested(Ingested):
    stage: ClassVar[str] = "ingest_lake"

    files: int = 0
    skipped: int = 0
    skipped_files: list[str] = []
    vanished: int = 0  # the files that have left the lake, and whose rows stay
    vanished_files: list[str] = []
    vanished_rows: int = 0
    delta_versions: dict[str, int] = {}  # by the table's folder


class StreamIngested(Ingested):
    stage: ClassVar[str] = "ingest_stream"


def conclude(home: Home, result: Ingested, *, changed: bool, for_variant: bool = False) -> Outcome:
    """Make the stage's outcome, and remember its rows so that only the first run to see them reports `new_data`."""
    content_id = digest({name: source.content_id for name, source in result.sources.items()})
    file = home.pipeline / "ingested" / f"{result.stage}.json"
    has_rows = any(source.accepted for source in result.sources.values())
    if new := has_rows and not for_variant and read_hint(file, str) != content_id:
        file.write_json(content_id)

    if not result.sources:
        summary = "no such source"
    elif changed:
        summary = f"{result.accepted:,} rows accepted, {result.rejected:,} rejected"
        summary += f", {result.not_matching:,} left out by `where`" * bool(result.not_matching)
    else:
        summary = "rows committed earlier are new to this run" if new else "nothing new"
    if isinstance(result, LakeIngested):
        summary += f"; {counted(result.skipped, 'file')} skipped" * bool(result.skipped)
        summary += f"; keeping the rows of {counted(result.vanished, 'deleted file')}" * bool(result.vanished)
    summary = f"{summary}. {' '.join(result.warnings)}" if result.warnings else summary
    result = result.model_copy(update={"new_data": new})
    return Outcome.of(result, content_id=content_id, idle=not changed, summary=summary)


def behind_production(source: str) -> str:
    return (
        f'Source "{source}" has data that production has yet to ingest, and a variant does not. '
        "To include it, first run: lakemill run --until ingest_stream"
    )
