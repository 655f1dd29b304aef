"""Reading the records of runs, to tell which records can go and what the other runs still need."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from lakemill.pipeline.cache import MANIFEST, read_manifest
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.runs import Run, RunStatus, StageRecord
from lakemill.pipeline.stage import CachedStage, Stage
from lakemill.storage.artifacts import InUse, pretrained_in_use
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.records import read_hint

_RETRY_WINDOW_SECONDS = 24 * 3600
_S3_READERS = 16


@dataclass(frozen=True)
class Retention:
    needed: InUse  # what live runs use, and what the next run will reuse
    old_runs: list[Run]  # those whose records can go


@dataclass(frozen=True)
class _Stored:
    run: Run
    records: dict[str, StageRecord]
    status: RunStatus

    @classmethod
    def of(cls, run: Run) -> "_Stored":
        records = run.records()
        return cls(run, records, run.result(records).status)

    @property
    def may_go_on(self) -> bool:
        return self.status in ("running", "unfinished", "failed")

    @property
    def is_live(self) -> bool:
        """A run has no process between two tasks or before a retry, so recent work counts as life."""
        return self.status == "running" or (self.may_go_on and self.run.seconds_idle() < _RETRY_WINDOW_SECONDS)

    @property
    def was_idle(self) -> bool:
        later = (self.records[stage.name] for stage in self.run.planned if not stage.begins_run)
        return self.status == "up_to_date" and not any(record.status == "ran" for record in later)


def retain(home: Home, stages: Mapping[str, Stage[Any]], *, cautious: bool) -> Retention:
    """Keep the newest `keep.runs` records, and what live runs and each stage's latest result use.

    Upkeep that nobody asked for is `cautious`. Idle runs then push no other record out, a run that stopped can go on
    for as long as its record is kept, and each stage's newest `keep.versions` results stay usable.
    """
    with ThreadPoolExecutor(1 if home.root.is_local else _S3_READERS) as pool:
        newest_first = list(pool.map(_Stored.of, Run.newest_first(home)))
    keep = home.config.keep
    latest: dict[tuple[str, bool], StageRecord] = {}
    kept: list[tuple[str, StageRecord]] = []
    old, busy_runs = [], 0
    for position, each in enumerate(newest_first):
        # Of each stage: the last result, and the last unfinished work, whose checkpoints a rerun resumes from.
        fresh = {
            (name, record.done): record
            for name, record in each.records.items()
            if record.work and (name, record.done) not in latest and (name, True) not in latest
        }
        latest |= fresh
        newer = busy_runs if cautious and not each.was_idle else position
        busy_runs += not each.was_idle
        stays = newer < keep.runs or bool(fresh)
        if each.is_live or (cautious and stays and each.may_go_on):
            kept += each.records.items()
        elif not stays:
            old.append(each.run)
    kept += ((name, record) for (name, _), record in latest.items())
    kept += _recent_results(newest_first, keep.versions) if cautious else ()

    needed = InUse.of(record.work for _, record in kept)
    for name, record in kept:
        if record.has_result:
            needed |= stages[name].in_use(record.outcome)
    return Retention(needed, old)


def wanted_next(home: Home, caches: Iterable[tuple[str, CachedStage[Any]]]) -> InUse:
    """Name what a run that is only beginning may use, though no record says so.

    That is what its config starts from, and each stage's last work: a run that starts over has lost its records.
    """
    config = home.config
    wanted = pretrained_in_use(config.recipe()) | InUse.of(source.indexed for source in config.sources)
    for name, stage in caches:
        stored = StoredResults(home, name)
        if files := [info for entry in stored.entries() for info in entry.walk() if not info.uri.endswith(MANIFEST)]:
            wanted |= InUse.of([max(files, key=lambda info: info.modified).uri])
        identity = read_hint(stored.folder / "latest.json", dict[str, Any])
        if identity and (manifest := read_manifest(stored.folder / digest(identity) / MANIFEST)):
            wanted |= stage.in_use(manifest.outcome) | InUse.of([manifest.work])
    return wanted


def _recent_results(newest_first: Iterable[_Stored], count: int) -> list[tuple[str, StageRecord]]:
    """Find each cached stage's newest different results, which a change of config may well go back to."""
    found: dict[str, dict[str, StageRecord]] = defaultdict(dict)
    for name, record in (pair for each in newest_first for pair in each.records.items()):
        if record.work and record.has_result and len(found[name]) < count:
            found[name].setdefault(record.work, record)
    return [(name, record) for name, by_work in found.items() for record in by_work.values()]
