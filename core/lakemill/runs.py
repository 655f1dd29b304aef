"""The stored record of a run: what it pinned, and how each of its stages ended."""

import re
import secrets
from datetime import UTC, datetime
from typing import Any, Literal

from lakemill.artifacts import Record
from lakemill.errors import UsageError
from lakemill.graph import STAGES, stages_until
from lakemill.hashing import digest
from lakemill.home import Home
from lakemill.leases import live_holder
from lakemill.stage import Outcome
from lakemill.storage import Location

StageStatus = Literal["running", "ran", "cached", "skipped", "failed"]
RunStatus = Literal["running", "unfinished", "succeeded", "up_to_date", "failed"]

_MODEL_STAGES = ("train", "evaluate", "register", "promote")


class RunSpec(Record):
    run_id: str
    started: datetime
    config: dict[str, Any]  # resolved, without its secrets
    until: str | None = None
    force: list[str] = []
    erasures: list[str] = []  # those that came before it


class StageRecord(Record):
    status: StageStatus
    seconds: float = 0.0
    outcome: Outcome = Outcome(outputs={})
    work: str | None = None  # the folder that a cached stage's attempts share
    halts: bool = False  # the stages after this one have nothing to do either
    error: str | None = None

    @property
    def done(self) -> bool:
        return self.status in ("ran", "cached", "skipped")


class StageResult(Record):
    """How one stage of a run ended."""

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


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def stage_purpose(stage: str, run_id: str) -> str:
    return f"{stage} of run {run_id}"


class Run:
    def __init__(self, home: Home, spec: RunSpec) -> None:
        self.home, self.spec = home, spec
        self.folder = _folder(home, spec.run_id)

    @classmethod
    def create(cls, home: Home, spec: RunSpec) -> "Run":
        """Begin a run. An id that was used before starts over, as when Airflow's user clears a DAG run."""
        run = cls(home, spec)
        for stage in reversed(STAGES):
            run._record_file(stage.name).delete()
        (run.folder / "run.json").write_bytes(spec.model_dump_json(indent=1).encode())
        return run

    @classmethod
    def open(cls, home: Home, run_id: str) -> "Run":
        try:
            return cls(home, RunSpec.model_validate_json((_folder(home, run_id) / "run.json").read_bytes()))
        except FileNotFoundError:
            raise UsageError(
                f'{home.config.name} has no run "{run_id}". `lakemill status` lists the runs, '
                "and the stage `prepare` begins one."
            ) from None

    @classmethod
    def newest_first(cls, home: Home) -> list["Run"]:
        files = [folder / "run.json" for folder in home.runs.children()]
        runs = [cls(home, RunSpec.model_validate_json(file.read_bytes())) for file in files if file.exists()]
        return sorted(runs, key=lambda run: run.spec.started, reverse=True)

    def pin_file(self, stage: str) -> Location:
        return self.folder / "pins" / f"{stage}.json"

    def save(self, stage: str, record: StageRecord) -> None:
        self._record_file(stage).write_bytes(record.model_dump_json(indent=1).encode())

    def records(self) -> dict[str, StageRecord]:
        stored = {file.name for file in (self.folder / "stages").children()}
        return {
            stage.name: StageRecord.model_validate_json(file.read_bytes())
            for stage in STAGES
            if (file := self._record_file(stage.name)).name in stored
        }

    def result(self, records: dict[str, StageRecord] | None = None) -> RunResult:
        records = {name: self._checked(name, record) for name, record in (records or self.records()).items()}
        status = self._status(records)
        if status not in ("running", "unfinished"):
            records = {stage.name: records.get(stage.name, StageRecord(status="skipped")) for stage in STAGES}
        return RunResult(
            run_id=self.spec.run_id,
            status=status,
            started=self.spec.started,
            stages={name: StageResult.of(record) for name, record in records.items()},
            error=next((record.error for record in records.values() if record.error), None),
        )

    def _checked(self, stage: str, record: StageRecord) -> StageRecord:
        """A killed process leaves its stage marked as running; its lease tells."""
        if record.status != "running":
            return record
        holder = live_holder(self.home.leases / f"{stage}.json")
        if holder and holder.purpose == stage_purpose(stage, self.spec.run_id):
            return record
        return StageRecord(status="failed", error="The process ended without a result. Run again to continue.")

    def _status(self, records: dict[str, StageRecord]) -> RunStatus:
        statuses = {record.status for record in records.values()}
        if "running" in statuses:
            return "running"
        if "failed" in statuses:
            return "failed"
        planned = [stage.name for stage in stages_until(self.spec.until)]
        if any(name not in records for name in planned):
            return "unfinished"
        # A run that was to make a model is judged by that, and not by the data work before it.
        decisive = (
            [name for name in planned if name in (*_MODEL_STAGES, *self.spec.force)]
            if "train" in planned
            else planned[1:] or planned
        )
        return "succeeded" if any(records[name].status == "ran" for name in decisive) else "up_to_date"

    def _record_file(self, stage: str) -> Location:
        return self.folder / "stages" / f"{stage}.json"


def _folder(home: Home, run_id: str) -> Location:
    """A run id is any text. Its folder's name is a harmless likeness, made unique by a hash."""
    likeness = re.sub(r"[^A-Za-z0-9_-]+", "-", run_id).strip("-")[:60]
    return home.runs / f"{likeness}-{digest(run_id)[:12]}".lstrip("-")
