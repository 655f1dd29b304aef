"""Collectives through shared memory, for CPU ranks on one machine, where gloo would copy through loopback sockets.

Each rank writes its slot, all meet at a gloo barrier, and each reads every slot. Two sets of slots take turns, so one
barrier a round is enough: nobody writes a set again before all have passed the next barrier, and so have read it.
"""

import mmap
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

FOLDER = Path("/dev/shm")
SLOT_BYTES = 2 << 20  # a longer message takes several rounds


class SharedMemory:
    """The collectives of one group, over memory that all its ranks have mapped.

    Tensors must be contiguous. Sums are taken in the order of the ranks, so all ranks get the same bits.
    """

    def __init__(self, memory: mmap.mmap, handle: Any) -> None:
        self._handle, self._rank, self._size = handle, handle.rank(), handle.size()
        self._slots = list(torch.frombuffer(memory, dtype=torch.uint8).view(2, self._size, -1))

    @classmethod
    def open(cls, handle: Any) -> "SharedMemory | None":
        """Map the memory, on every rank of the group. None if they are on several machines, or there is no room."""
        names, size, memory = [f"lakemill-{uuid.uuid4().hex}"], 2 * handle.size() * SLOT_BYTES, None
        dist.broadcast_object_list(names, group=handle, group_src=0)
        path = FOLDER / names[0]
        try:
            if handle.rank() == 0:
                with suppress(OSError, AttributeError):  # macOS has neither the folder nor the call
                    path.touch(0o600, exist_ok=False)
                    with path.open("r+b") as file:
                        os.posix_fallocate(file.fileno(), 0, size)  # a page that is missing later would be a SIGBUS
            dist.barrier(handle)
            with suppress(OSError, ValueError), path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
            failures = torch.tensor([memory is None], dtype=torch.int64)
            dist.all_reduce(failures, group=handle)
        finally:
            with suppress(OSError):
                path.unlink()  # the memory lasts as long as the ranks do
        return cls(memory, handle) if memory is not None and not failures.item() else None

    def _exchange(self, message: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Share a [rows, n] message in rounds. Each yields its columns, and their values: [ranks, rows, columns]."""
        width = SLOT_BYTES // message.itemsize // len(message)
        for start in range(0, message.shape[1], width):
            columns = slice(start, start + width)
            mine = message[:, columns]
            self._slots.reverse()
            everyone = self._slots[0].view(message.dtype)[:, : mine.numel()].unflatten(1, mine.shape)
            everyone[self._rank] = mine
            dist.barrier(self._handle)
            yield columns, everyone

    def _sum(self, message: Tensor, row: int, out: Tensor) -> None:
        for columns, everyone in self._exchange(message):
            first, second, *others = everyone[:, row]
            total = torch.add(first, second, out=out.view(-1)[columns])
            for term in others:
                total.add_(term)

    @torch.no_grad()
    def all_reduce_(self, tensor: Tensor) -> None:
        self._sum(tensor.view(1, -1), 0, tensor)

    @torch.no_grad()
    def reduce_scatter_into(self, shard: Tensor, whole: Tensor) -> None:
        self._sum(whole.view(self._size, -1), self._rank, shard)

    @torch.no_grad()
    def all_gather_into(self, whole: Tensor, shard: Tensor) -> None:
        for columns, everyone in self._exchange(shard.view(1, -1)):
            whole.view(self._size, -1)[:, columns] = everyone[:, 0]
