"""The stored record of a run: what it pinned, and how each of its stages ended."""

import logging
import re
import time
import uuid
from datetime import UTC, datetime
from functools import cache
from typing import Any, Literal, Self

from lakemill import secrets
from lakemill.config import Config
from lakemill.errors import UsageError
from lakemill.pipeline.graph import STAGES, StageSpec, ancestors, stage_named, stages_until
from lakemill.pipeline.turns import lease_name
from lakemill.storage import Location
from lakemill.storage.artifacts import Record
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.leases import live_holder
from lakemill.storage.outcome import Outcome
from lakemill.storage.records import DamagedFile, read_hint, read_record
from lakemill.storage.variants import Variant

log = logging.getLogger(__name__)

RUN_FILE = "run.json"

StageStatus = Literal["running", "ran", "cached", "skipped", "failed"]
RunStatus = Literal["running", "unfinished", "succeeded", "up_to_date", "failed"]

# The graph of the first release, whose runs did not store theirs.
_FIRST_GRAPH = [
    "prepare", "ingest_lake", "ingest_stream", "curate", "fit_tokenizer",
    "tokenize", "train", "evaluate", "register", "promote",
]  # fmt: skip


class RunSpec(Record):
    """What a run pins as it begins."""

    run_id: str
    started: datetime
    config: dict[str, Any]  # resolved, without its secrets
    until: str | None = None
    force: list[str] = []
    erasures: list[str] = []  # those that came before it
    stages: list[str] = _FIRST_GRAPH  # the whole graph at that time: a stage added later is no part of this run
    variant: Variant | None = None
    given: list[str] = []  # the stages whose results it takes from an earlier run
    config_file_id: str | None = None  # a digest of the file, to notice an edit


class StageRecord(Record):
    """How one stage of a run stands, as it is stored."""

    status: StageStatus
    seconds: float = 0.0
    outcome: Outcome = Outcome(outputs={})
    work: str | None = None  # the folder that a cached stage's attempts share
    halts: bool = False  # the stages after this one have nothing to do either
    error: str | None = None
    attempt: str = ""  # while it runs: makes the record differ from any other attempt's, for compare-and-swap
    given: bool = False  # it was made from a model's record, and has only what the record keeps

    @classmethod
    def running(cls, work: str | None = None) -> Self:
        return cls(status="running", work=work, attempt=uuid.uuid4().hex[:12])

    @property
    def done(self) -> bool:
        return self.status in ("ran", "cached", "skipped")

    @property
    def has_result(self) -> bool:
        return self.done and not self.halts and not self.given


class StageResult(Record):
    """How one stage of a run ended, as users see it."""

    status: StageStatus
    seconds: float
    outputs: dict[str, Any]
    summary: str

    @classmethod
    def of(cls, record: StageRecord) -> "StageResult":
        summary = record.error or record.outcome.summary
        return cls(status=record.status, seconds=record.seconds, outputs=record.outcome.outputs, summary=summary)


class RunResult(Record):
    """A run as `run --json` and `status --json` show it."""

    run_id: str
    status: RunStatus
    started: datetime
    stages: dict[str, StageResult]
    error: str | None = None
    variant: str | None = None


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"


def stage_purpose(stage: str, run_id: str) -> str:
    return f"{stage} of run {run_id}"


class Run:
    """One run's folder under `home`."""

    def __init__(self, home: Home, spec: RunSpec) -> None:
        self.home, self.spec = home, spec
        self.folder = _folder(home, spec.run_id)

    @classmethod
    def create(cls, home: Home, spec: RunSpec) -> "Run":
        """Begin a run. An id that was used before starts over, as when Airflow's user clears a DAG run."""
        run = cls(home, spec)
        for stage in reversed(STAGES):
            run._record_file(stage.name).delete()
        (run.folder / RUN_FILE).write_bytes(spec.model_dump_json(indent=1).encode())
        return run

    @classmethod
    def open(cls, home: Home, run_id: str) -> "Run":
        folder = _folder(home, run_id)
        if not (folder / RUN_FILE).exists() and not (folder / "stages").children():
            raise UsageError(
                f'{home.config.name} has no run "{run_id}". `lakemill status` lists the runs, '
                "and the stage `prepare` begins one."
            )
        return cls(home, read_record(folder / RUN_FILE, RunSpec))

    @classmethod
    def newest_first(cls, home: Home) -> list["Run"]:
        """List the runs. One whose file is damaged is left out with a warning, so that it blocks nothing."""
        runs = []
        for file in (folder / RUN_FILE for folder in home.runs.children()):
            if spec := read_hint(file, RunSpec):
                runs.append(cls(home, spec))
            elif file.exists():
                _warn_once(str(DamagedFile.at(file)))
        return sorted(runs, key=lambda run: run.spec.started, reverse=True)

    @classmethod
    def of_production(cls, home: Home) -> list["Run"]:
        """List the runs that are no variants, newest first."""
        return [run for run in cls.newest_first(home) if run.spec.variant is None]

    @property
    def stages(self) -> list[StageSpec]:
        """The stages that the graph had when this run began."""
        return [stage for stage in STAGES if stage.name in self.spec.stages]

    @property
    def planned(self) -> list[StageSpec]:
        """Those of `stages` that the run is to perform."""
        return [stage for stage in stages_until(self.spec.until) if stage.name in self.spec.stages]

    @property
    def production(self) -> Home:
        """The home with production's config, which only a variant's differs from."""
        if self.spec.variant is None:
            return self.home
        return Home(Config.model_validate(secrets.restore(self.spec.variant.production, self.home.config.plain())))

    def home_for(self, stage: StageSpec) -> Home:
        return self.production if stage.role == "ingest" else self.home

    def ingest_records(self) -> dict[str, StageRecord]:
        """Return the ingest stages' records, as a run has them that takes these rows for its own."""
        ingesting = (pair for pair in self.records().items() if stage_named(pair[0]).role == "ingest")
        return {name: StageRecord(status="cached", outcome=record.outcome) for name, record in ingesting}

    def seconds_idle(self) -> float:
        return time.time() - max((file.modified for file in self.folder.walk()), default=0.0)

    def delete(self) -> None:
        """Delete the run's records, in an order that leaves a whole, unfinished run at any moment."""
        for stage in reversed(STAGES):
            self._record_file(stage.name).delete()
        for part in (*(child for child in self.folder.children() if child.name != RUN_FILE), self.folder):
            part.delete()

    def save(self, stage: str, record: StageRecord) -> None:
        self._record_file(stage).write_bytes(record.model_dump_json(indent=1).encode())

    def records(self) -> dict[str, StageRecord]:
        """Read the stages' records. A damaged or lost one counts as a failure, whose error names the file."""
        records = {}
        for name, file in self.record_files().items():
            try:
                records[name] = read_record(file, StageRecord)
            except DamagedFile as error:
                records[name] = StageRecord(status="failed", error=str(error))
        return records

    def record_files(self) -> dict[str, Location]:
        """Name the records that the run should have: those that are stored, and those that they waited for."""
        names = {file.name for file in (self.folder / "stages").children()}
        stored = [stage for stage in self.stages if self._record_file(stage.name).name in names]
        begun = {each.name for stage in stored for each in (stage, *ancestors(stage))}
        return {stage.name: self._record_file(stage.name) for stage in self.stages if stage.name in begun}

    def result(self, records: dict[str, StageRecord] | None = None) -> RunResult:
        records = {name: self._checked(name, record) for name, record in (records or self.records()).items()}
        status = self._status(records)
        if status not in ("running", "unfinished"):
            records = {stage.name: records.get(stage.name, StageRecord(status="skipped")) for stage in self.stages}
        return RunResult(
            run_id=self.spec.run_id,
            status=status,
            started=self.spec.started,
            stages={name: StageResult.of(record) for name, record in records.items()},
            error=next((record.error for record in records.values() if record.error), None),
            variant=self.spec.variant.name if self.spec.variant else None,
        )

    def _checked(self, stage: str, record: StageRecord) -> StageRecord:
        """Correct a record that a killed process left marked as running: such a stage holds no lease."""
        if record.status != "running":
            return record
        holder = live_holder(self.home.lease_file(lease_name(stage_named(stage), self.spec.variant)))
        if holder and holder.purpose == stage_purpose(stage, self.spec.run_id):
            return record
        return StageRecord(status="failed", error="The process ended without a result. Run again to continue.")

    def _status(self, records: dict[str, StageRecord]) -> RunStatus:
        statuses = {record.status for record in records.values()}
        if "running" in statuses:
            return "running"
        if "failed" in statuses:
            return "failed"
        planned = self.planned
        if any(stage.name not in records for stage in planned):
            return "unfinished"
        # A run that was to make a model is judged by that, and not by the data work before it.
        if any(stage.role == "model" for stage in planned):
            decisive = [stage for stage in planned if stage.role == "model" or stage.name in self.spec.force]
        else:
            decisive = [stage for stage in planned if not stage.begins_run] or planned
        return "succeeded" if any(records[stage.name].status == "ran" for stage in decisive) else "up_to_date"

    def _record_file(self, stage: str) -> Location:
        return self.folder / "stages" / f"{stage}.json"


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _folder(home: Home, run_id: str) -> Location:
    """Name a run's folder. A run id is any text, so the name is its safe characters, made unique by a hash."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", run_id).strip("-")[:60]
    return home.runs / f"{readable}-{digest(run_id)[:12]}".lstrip("-")
