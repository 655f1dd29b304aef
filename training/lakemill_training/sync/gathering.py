"""Bringing every rank's boxes of the weights to rank 0, in bf16. It is the same under every layout."""

import math
from collections import defaultdict
from collections.abc import Iterable

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lakemill_training.parallel.boxes import Box
from lakemill_training.parallel.mesh import Group

Boxes = list[tuple[str, Box]]


class Gathered:
    """A TensorSource over the ranks' flat buffers. It copies nothing until it is read."""

    def __init__(self, boxes: list[Boxes], buffers: list[Tensor]) -> None:
        self._pieces: dict[str, list[tuple[Box, np.ndarray]]] = defaultdict(list)
        for theirs, buffer in zip(boxes, buffers, strict=True):
            for (name, box), values in zip(theirs, buffer.split(_sizes(theirs)), strict=True):
                self._pieces[name].append((box, values.view(box.shape).view(torch.int16).numpy()))

    def read(self, name: str, box: Box) -> np.ndarray:
        whole = np.empty(box.shape, np.int16)
        for held, values in self._pieces[name]:
            if shared := held.overlap(box):
                whole[shared.within(box)] = values[shared.within(held)]
        return whole.view(ml_dtypes.bfloat16)


class Gatherer:
    """Gathers the weights on rank 0. Every rank builds one, and calls it at the same steps."""

    def __init__(self, world: Group) -> None:
        self._world = world
        # Through host memory, so that rank 0's GPU never has to hold the whole model.
        self._group = dist.new_group(backend="gloo") if world.size > 1 else None

    def gather(self, weights: Iterable[tuple[str, Box, Tensor]]) -> Gathered | None:
        """Give rank 0 a copy of all the weights, which later steps leave alone. The other ranks get None."""
        held = list(weights)
        mine = [(name, box) for name, box, _ in held]
        buffer = _buffer(mine)
        for part, (_, box, tensor) in zip(buffer.split(_sizes(mine)), held, strict=True):
            part.view(box.shape).copy_(tensor.detach())
        boxes = [mine] * self._world.size
        if self._group:
            dist.all_gather_object(boxes, mine, self._group)
        if self._world.rank > 0:
            if mine:
                dist.send(buffer, 0, self._group)
            return None
        buffers = [buffer, *map(_buffer, boxes[1:])]
        for rank in range(1, self._world.size):
            if boxes[rank]:
                dist.recv(buffers[rank], rank, self._group)
        return Gathered(boxes, buffers)


def _sizes(boxes: Boxes) -> list[int]:
    return [math.prod(box.shape) for _, box in boxes]


def _buffer(boxes: Boxes) -> Tensor:
    return torch.empty(sum(_sizes(boxes)), dtype=torch.bfloat16)
