"""Checkpoints in storage.

step-00000050/rank-00000.safetensors   each rank's boxes of the weights and of the optimizer's moments
              metrics.jsonl            every step so far
              manifest.json            each file's checksum and boxes; written last, which publishes the rest
latest.json                            the last step that was published
diverged.json                          if the run diverged: the first step of the trouble
"""

import logging
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from lakemill.errors import LakemillError, UsageError
from lakemill.storage import Location
from lakemill.storage.artifacts import Checkpoint
from lakemill.storage.hashing import digest, file_digest
from lakemill.storage.problems import copy_file
from lakemill_training.checkpoint.manifest import LATEST, MANIFEST, METRICS, CheckpointManifest, StoredFile
from lakemill_training.parallel.boxes import Box

log = logging.getLogger(__name__)


class DamagedCheckpoint(LakemillError):
    """A checkpoint is not what was written."""


class SavedState:
    """One checkpoint. A file is verified before anything is read from it."""

    def __init__(self, folder: Location, manifest: CheckpointManifest) -> None:
        self._folder, self.manifest = folder, manifest
        self._files = {file.name: file for file in manifest.files}
        self._verified: dict[str, Path] = {}
        self._opened: dict[str, Any] = {}
        self._pieces: dict[str, list[tuple[str, Box]]] = defaultdict(list)
        for file in manifest.files:
            for name, box in file.boxes.items():
                self._pieces[name].append((file.name, box))

    @classmethod
    def open(cls, folder: Location, step: int) -> "SavedState":
        file = folder / MANIFEST
        try:
            stored = file.read_json()
            manifest = CheckpointManifest.model_validate(stored)
            whole = stored.pop("checksum") == digest(stored) and manifest.step == step
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{file} is missing, so it was never finished") from None
        except (ValueError, KeyError):
            whole = False
        if not whole:
            raise DamagedCheckpoint(f"{file} does not match its checksum")
        return cls(folder, manifest)

    def updates_of(self, optimizer: str) -> int:
        """How many updates lie behind the moments. They mean nothing to another optimizer, which is refused."""
        manifest = self.manifest
        if manifest.optimizer != optimizer:
            raise UsageError(
                f"The checkpoint {self._folder} holds the state of {manifest.optimizer}, and train.optimizer is "
                f"{optimizer}. Set it to {manifest.optimizer}, or start again from step 0 with --force train."
            )
        return manifest.step if manifest.updates is None else manifest.updates

    def _path(self, name: str) -> Path:
        if name not in self._verified:
            try:
                path = (self._folder / name).fetch()
            except FileNotFoundError:
                raise DamagedCheckpoint(f"{self._folder / name} is missing") from None
            if file_digest(path) != self._files[name].digest:
                raise DamagedCheckpoint(f"{self._folder / name} does not match its checksum")
            self._verified[name] = path
        return self._verified[name]

    def verify(self) -> None:
        for name in self._files:
            self._path(name)

    def metrics(self) -> bytes:
        return self._path(METRICS).read_bytes()

    def read(self, name: str, box: Box) -> np.ndarray:
        """Put a box together from whichever saved boxes overlap it."""
        parts = []
        for file, saved in self._pieces[name]:
            if shared := saved.overlap(box):
                if file not in self._opened:
                    self._opened[file] = safe_open(self._path(file), "numpy")
                parts.append((shared, self._opened[file].get_slice(name)[shared.within(saved)]))
        if sum(values.size for _, values in parts) != np.prod(box.shape):
            raise LakemillError(f"{self._folder} holds another model: its {name} does not fit. Use --force train.")
        whole = np.empty(box.shape, parts[0][1].dtype)
        for shared, values in parts:
            whole[shared.within(box)] = values
        return whole


class CheckpointStore:
    """The checkpoints of one training run. It refuses any that was trained on other data than `data_id` names."""

    def __init__(self, root: Location, data_id: str) -> None:
        self.root, self._data_id = root, data_id

    def folder(self, step: int) -> Location:
        return self.root / f"step-{step:08d}"

    def _steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", child.name) for child in self.root.children())
        return sorted(int(match[1]) for match in matches if match)

    def published(self) -> list[Checkpoint]:
        steps = [step for step in self._steps() if (self.folder(step) / MANIFEST).exists()]
        return [Checkpoint(step=step, uri=self.folder(step).uri) for step in steps]

    def open(self, step: int) -> SavedState:
        saved = SavedState.open(self.folder(step), step)
        if saved.manifest.data_id != self._data_id:
            raise UsageError(
                f"The checkpoint {self.folder(step)} was trained on other data, or in another order, than this run "
                "would read. Restore that data, or start again from step 0 with --force train."
            )
        return saved

    def newest_verified(self) -> int | None:
        """Find the newest intact checkpoint's step, to resume from. None only if none was ever published."""
        for step in reversed(self._steps()):
            try:
                self.open(step).verify()
                return step
            except DamagedCheckpoint as damage:
                log.warning("Cannot resume from the checkpoint of step %d: %s.", step, damage)
        if self.published() or (self.root / LATEST).exists():
            raise UsageError(
                f"Every checkpoint in {self.root} is damaged or gone. "
                "Restore one, or start again from step 0 with --force train."
            )
        return None

    def adopt(self, other: "CheckpointStore", step: int) -> None:
        """Copy a checkpoint of another run on the same data, so that this run resumes from it."""
        manifest = other.open(step).manifest
        for file in manifest.files:
            copy_file(other.folder(step) / file.name, self.folder(step) / file.name)
        self.publish(step, manifest.files, manifest.optimizer, manifest.updates)

    def publish(self, step: int, files: list[StoredFile], optimizer: str = "adamw", updates: int | None = None) -> None:
        manifest = CheckpointManifest(
            step=step, data_id=self._data_id, files=files, optimizer=optimizer, updates=updates
        )
        stored = manifest.model_dump(mode="json")
        (self.folder(step) / MANIFEST).write_json(stored | {"checksum": digest(stored)})
        (self.root / LATEST).write_json({"step": step})
        names = {MANIFEST, *(file.name for file in files)}
        for name in {info.uri.rpartition("/")[2] for info in self.folder(step).walk()} - names:
            (self.folder(step) / name).delete()  # left by an attempt that was killed, or that had more ranks

    def prune(self, step: int, keep: int, spared: int | None = None) -> None:
        """Keep the newest published checkpoints up to `step`, and that of `spared`. Remove all else before `step`."""
        kept = [checkpoint.step for checkpoint in self.published() if checkpoint.step <= step][-keep:]
        for old in self._steps():
            if old < step and old not in (*kept, spared):
                (self.folder(old) / MANIFEST).delete()
                self.folder(old).delete()
