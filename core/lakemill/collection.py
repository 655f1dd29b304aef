"""Freeing the storage that no kept model and no live run needs."""

import logging
import re
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from lakemill import extras
from lakemill.cache import read_manifest
from lakemill.home import Home
from lakemill.leases import LeaseTaken
from lakemill.model_records import ModelRecord, read_model_record
from lakemill.runs import Run, StageRecord
from lakemill.storage import Location
from lakemill.tracking.history import History
from lakemill.tracking.registry import Registry, Version
from lakemill.tracking.training_run import CHECKPOINT_TAG

log = logging.getLogger(__name__)

_TABLE_STAGES = ("ingest_lake", "ingest_stream", "curate")
_RETRY_WINDOW_SECONDS = 24 * 3600
_BULK = (".bin", ".safetensors")
_RESULT_FOLDER = re.compile(r".*/stages/(\w+/\w+/work[\w-]*)(/attempt-\w+)?")


@dataclass
class Freed:
    """Bytes."""

    shards: int = 0
    training: int = 0
    tables: int = 0
    runs: int = 0
    kept_versions: list[int] = field(default_factory=list)
    busy_stages: list[str] = field(default_factory=list)  # running, so their storage was left alone


@dataclass
class _References:
    """The work and attempt folders, relative to `stages`, and the snapshots that some stored values mention."""

    folders: set[str] = field(default_factory=set)
    snapshots: set[int] = field(default_factory=set)

    def add(self, value: Any, key: str = "") -> None:
        if isinstance(value, dict):
            for name, item in value.items():
                self.add(item, name)
        elif isinstance(value, list):
            for item in value:
                self.add(item, key)
        elif isinstance(value, int) and key.endswith("snapshot_id"):
            self.snapshots.add(value)
        elif isinstance(value, str) and (match := _RESULT_FOLDER.match(value)):
            self.folders |= {match[1], match[1] + (match[2] or "")}

    def __contains__(self, folder: Location) -> bool:
        match = _RESULT_FOLDER.match(folder.uri)
        return match is not None and match[1] + (match[2] or "") in self.folders


def collect(home: Home, dry_run: bool) -> Freed:
    freed = Freed()
    if not home.pipeline.exists():
        return freed
    with ExitStack() as leases:
        # Leases first, then runs, then versions: work that ends meanwhile shows up in one of the three.
        for stage in (*_TABLE_STAGES, "tokenize", "train"):
            try:
                leases.enter_context(home.lease(stage, "gc", wait=False))
            except LeaseTaken:
                freed.busy_stages.append(stage)
        needed, lineage = _References(), _References()
        old_runs = _mark_runs(home, needed)
        registry = Registry(home)
        records = {
            version.number: (version, read_model_record(home, version.model_id)) for version in registry.versions()
        }
        freed.kept_versions = _kept_versions(registry, [version for version, _ in records.values()])
        for number, (_, record) in records.items():
            (needed if number in freed.kept_versions else lineage).add(record.model_dump() if record else None)

        sweeper = _Sweeper(home, needed, lineage, dry_run)
        freed.runs = sum(sweeper.delete(run.folder) for run in old_runs)
        if "tokenize" not in freed.busy_stages:
            freed.shards = sweeper.sweep("tokenize")
        if "train" not in freed.busy_stages:
            freed.training = sweeper.sweep("train")
        if not set(_TABLE_STAGES) & set(freed.busy_stages):
            freed.tables = extras.load("lakemill_etl.expiry").expire(home, needed.snapshots, dry_run)
    if not dry_run:
        _forget_checkpoints(registry, (records[number] for number in records.keys() - freed.kept_versions))
    return freed


def _kept_versions(registry: Registry, newest_first: list[Version]) -> list[int]:
    kept = {version.number for version in newest_first[: registry.home.config.keep.versions]}
    kept |= {version.number for version in newest_first if version.aliases}
    if target := History(registry).rollback_target():
        kept.add(target)
    return sorted(kept)


def _mark_runs(home: Home, needed: _References) -> list[Run]:
    """Mark what live runs use, and what the next run will reuse. Returns the runs whose records can go."""
    latest: dict[tuple[str, bool], StageRecord] = {}
    old = []
    for position, run in enumerate(Run.newest_first(home)):
        records = run.records()
        # Of each stage: the last result, and the last unfinished work, whose checkpoints a rerun resumes from.
        fresh = {
            (name, record.done): record
            for name, record in records.items()
            if record.work and (name, record.done) not in latest and (name, True) not in latest
        }
        latest |= fresh
        if _is_live(run):
            needed.add([record.model_dump() for record in records.values()])
        elif position >= home.config.keep.runs and not fresh:
            old.append(run)
    needed.add([record.model_dump() for record in latest.values()])
    return old


def _is_live(run: Run) -> bool:
    """Between two tasks, and before a retry, a run has no process. So recent activity counts as life."""
    status = run.result().status
    if status in ("unfinished", "failed"):
        return time.time() - max(file.modified for file in run.folder.walk()) < _RETRY_WINDOW_SECONDS
    return status == "running"


@dataclass(frozen=True)
class _Sweeper:
    home: Home
    needed: _References
    lineage: _References  # of older versions, whose small files stay: document ids, data plans, metrics
    dry_run: bool

    def sweep(self, stage: str) -> int:
        freed = 0
        for entry in (self.home.stages / stage).children():
            if not entry.name.isalnum():  # not a fingerprint
                continue
            manifest, used = read_manifest(entry / "manifest.json"), _References()
            if manifest:
                used.add(manifest.model_dump())
                if not used.folders <= self.needed.folders:  # first, so that no result is ever half there
                    freed += self.delete(entry / "manifest.json")
            freed += sum(self._sweep_work(work) for work in entry.children() if work.name.startswith("work"))
        return freed

    def _sweep_work(self, work: Location) -> int:
        if work not in self.needed and work not in self.lineage:
            return self.delete(work)
        freed = 0
        for part in work.children():
            if part in self.needed:
                continue
            if part.name == "checkpoints" or part not in self.lineage:
                freed += self.delete(part)
            else:
                freed += sum(self.delete(self.home.locate(f.uri)) for f in list(part.walk()) if f.uri.endswith(_BULK))
        return freed

    def delete(self, location: Location) -> int:
        size = sum(file.size for file in location.walk())
        if not self.dry_run:
            location.delete()
        return size


def _forget_checkpoints(registry: Registry, versions: Iterable[tuple[Version, ModelRecord | None]]) -> None:
    for version, record in versions:
        if record is None or version.mlflow_run_id is None:
            continue
        with registry.connection.client() as client:
            for key, uri in client.get_run(version.mlflow_run_id).data.tags.items():
                if key.startswith(CHECKPOINT_TAG) and not registry.home.locate(uri).exists():
                    client.delete_tag(version.mlflow_run_id, key)
