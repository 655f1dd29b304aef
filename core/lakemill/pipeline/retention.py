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
from lakemill.registry.model_records import whole_model_record
from lakemill.storage.artifacts import InUse, pretrained_in_use
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.records import read_hint
from lakemill.storage.variants import is_variants_work

_DAY = _RETRY_WINDOW_SECONDS = 24 * 3600
_S3_READERS = 16


@dataclass(frozen=True)
class Retention:
    needed: InUse  # what live runs use, and what the next run will reuse
    old_runs: list[Run]  # those whose records can go
    old_variants: list[Run]  # which go with all that they made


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

    A variant counts for none of this. It stays whole for `keep.variant_days`, and to a `cautious` caller for good.
    """
    with ThreadPoolExecutor(1 if home.root.is_local else _S3_READERS) as pool:
        stored = list(pool.map(_Stored.of, Run.newest_first(home)))
    keep, newest_first = home.config.keep, [each for each in stored if not each.run.spec.variant]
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

    variants = [each for each in stored if each.run.spec.variant]
    old_variants = [] if cautious else _expired(variants, keep.variant_days)
    staying = [each for each in variants if each not in old_variants]
    kept += (pair for each in staying for pair in each.records.items())

    needed = InUse.of(record.work for _, record in kept)
    for name, record in kept:
        if record.has_result:
            needed |= stages[name].in_use(record.outcome)
    for each in staying:
        variant = each.run.spec.variant
        if variant and each.may_go_on and (repeated := whole_model_record(home, variant.reproduces)):
            needed |= repeated.curated.in_use() | repeated.tokenized.in_use()
    return Retention(needed, old, [each.run for each in old_variants])


def _expired(variants: list[_Stored], days: int) -> list[_Stored]:
    """Choose the variants that can go. The run that holds an experiment's data stays as long as any of its variants."""
    old = [each for each in variants if not each.is_live and each.run.seconds_idle() >= days * _DAY]
    younger = (each.run.spec.variant for each in variants if each not in old)
    shared = {variant.experiment.data_run for variant in younger if variant and variant.experiment}
    return [each for each in old if each.run.spec.run_id not in shared]


def wanted_next(home: Home, caches: Iterable[tuple[str, CachedStage[Any]]]) -> InUse:
    """Name what a run that is only beginning may use, though no record says so.

    That is what its config starts from, and each stage's last work: a run that starts over has lost its records.
    """
    config = home.config
    wanted = pretrained_in_use(config.recipe()) | InUse.of(source.indexed for source in config.sources)
    for name, stage in caches:
        stored = StoredResults(home, name)
        if files := [info for work in stored.work_folders() if not is_variants_work(work) for info in work.walk()]:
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
