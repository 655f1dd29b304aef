"""What each training run leaves beside its checkpoints, so that a later one can tell whether to go on from them."""

import json
import logging
import math
from dataclasses import dataclass
from datetime import datetime
from statistics import median
from typing import Any

from lakemill.pipeline.results import StoredResults
from lakemill.storage import Location
from lakemill.storage.artifacts import Record, Trained
from lakemill.storage.home import Home
from lakemill.storage.records import read_hint
from lakemill.storage.variants import is_variants_work
from lakemill_training.checkpoint.manifest import DIVERGED
from lakemill_training.checkpoint.store import CheckpointStore, DamagedCheckpoint

log = logging.getLogger(__name__)

CHECKPOINTS, SAMPLE_LOSSES = "checkpoints", "sample_losses"  # in a work folder
_COURSE = "course.json"  # in a work folder
_BLOWN_UP = 1.0  # nats above the lowest level that the loss has had
_LEVEL_STEPS = 5


class Course(Record):
    """How one run trains, and how it began."""

    identity: dict[str, Any]  # the stage's
    data_id: str  # DataPlan.content_id
    started: datetime
    steps: int
    warmup_steps: int
    last_steady_step: int
    phase_starts: list[int] = []  # the first step of each phase but the first
    start: str | None = None  # as in Trained
    warnings: list[str] = []

    @classmethod
    def read(cls, work: Location) -> "Course | None":
        return read_hint(work / _COURSE, cls)

    def write(self, work: Location) -> None:
        (work / _COURSE).write_json(self.model_dump(mode="json"))

    def last_shared_step(self, other: "Course") -> float:
        """Find how far two runs on the same data read alike: until one begins a phase that the other does not."""
        pairs = zip(self.phase_starts, other.phase_starts, strict=True)
        return min((min(pair) - 1 for pair in pairs if pair[0] != pair[1]), default=math.inf)

    def differences(self, other: "Course") -> set[str]:
        """Name the parts of the identities that differ, and in `train` and `model` the keys."""
        mine, theirs = _flat(self.identity), _flat(other.identity)
        return {key for key in mine | theirs if mine.get(key) != theirs.get(key)}


def _flat(identity: dict[str, Any]) -> dict[str, Any]:
    flat = json.loads(json.dumps(identity))  # as it is once stored
    for section in ("train", "model"):
        flat |= {f"{section}.{key}": value for key, value in flat.pop(section).items()}
    return flat


@dataclass(frozen=True)
class EarlierRun:
    work: Location
    course: Course

    @classmethod
    def newest_first(cls, home: Home, *, besides: Location) -> list["EarlierRun"]:
        """List production's runs. A variant's checkpoints must not shape another model."""
        works = StoredResults(home, Trained.stage).work_folders()
        others = (work for work in works if work.uri != besides.uri and not is_variants_work(work))
        found = [cls(work, course) for work in others if (course := Course.read(work))]
        return sorted(found, key=lambda run: run.course.started, reverse=True)

    @property
    def store(self) -> CheckpointStore:
        return CheckpointStore(self.work / CHECKPOINTS, self.course.data_id)

    @property
    def first_bad_step(self) -> int | None:
        """Where the trouble began, if the run diverged."""
        return read_hint(self.store.root / DIVERGED, int)

    def sound_step(self, highest: float) -> int | None:
        """Find the newest checkpoint, up to a step, that is intact and from before any divergence."""
        if first_bad := self.first_bad_step:
            highest = min(highest, first_bad - 2)  # the step before the bad one is the one that did the harm
        for step in reversed([each.step for each in self.store.published() if each.step <= highest]):
            try:
                saved = self.store.open(step)
                saved.verify()
            except DamagedCheckpoint as damage:
                log.warning("Cannot go on from the checkpoint of step %d: %s.", step, damage)
                continue
            phase_start = max((first for first in self.course.phase_starts if first <= step), default=1)
            if not (first_bad and _has_blown_up(saved.metrics().splitlines()[phase_start - 1 :])):
                return step
        return None


def _has_blown_up(metrics: list[bytes]) -> bool:
    """A loss can soar for many steps before any is bad."""
    losses = [line["loss"] for line in map(json.loads, metrics) if "loss" in line]
    levels = [median(losses[max(stop - _LEVEL_STEPS, 0) : stop]) for stop in range(1, len(losses) + 1)]
    return bool(levels) and levels[-1] > min(levels) + _BLOWN_UP
