"""Writing checkpoints in the background: a step waits only for a copy of the state in host memory."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch.distributed as dist
from torch import Tensor

from lakemill.hashing import file_digest
from lakemill_training.boxes import Box
from lakemill_training.checkpoint.store import METRICS, CheckpointStore, StoredFile
from lakemill_training.disk import save_tensors, writing_to
from lakemill_training.job import Sink
from lakemill_training.parallel.mesh import Group


class Saver:
    def __init__(self, store: CheckpointStore, world: Group, keep: int, sink: Sink) -> None:
        self._store, self._world, self._keep, self._sink = store, world, keep, sink
        # The thread has a group of its own, so that its collective cannot cross those of the step.
        self._group = dist.new_group(backend="gloo") if world.size > 1 else None
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def save(self, step: int, state: Iterable[tuple[str, Box, Tensor]], metrics: list[str]) -> None:
        """Every rank calls this."""
        self.wait()
        arrays, boxes = {}, {}
        for name, box, tensor in state:
            arrays[name], boxes[name] = tensor.to("cpu", copy=True).numpy(), box
        self._pending = self._thread.submit(self._write, step, arrays, boxes, list(metrics))

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        if self._pending:
            self._pending.result()
            self._pending = None

    def _write(self, step: int, arrays: dict[str, np.ndarray], boxes: dict[str, Box], metrics: list[str]) -> None:
        folder, files = self._store.folder(step), []
        with writing_to(folder, "the checkpoint"):
            with folder.writing() as local:
                if arrays:
                    path = local / f"rank-{self._world.rank:05d}.safetensors"
                    save_tensors(arrays, path)
                    arrays.clear()
                    files.append(StoredFile(name=path.name, digest=file_digest(path), boxes=boxes))
                if self._world.rank == 0:
                    (local / METRICS).write_text("".join(f"{line}\n" for line in metrics))
                    files.append(StoredFile(name=METRICS, digest=file_digest(local / METRICS), boxes={}))
            everyone = [files] * self._world.size
            if self._group:
                dist.all_gather_object(everyone, files, self._group)
            if self._world.rank == 0:
                self._store.publish(step, [file for theirs in everyone for file in theirs])
                self._sink.checkpoint(step, folder.uri)
                self._store.prune(step, self._keep)
