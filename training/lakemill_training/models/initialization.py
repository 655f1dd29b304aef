"""Initial weights that depend on the seed and the parameter's name, and not on the layout."""

import math

import torch
from torch import Tensor

from lakemill.storage.hashing import digest
from lakemill_training.models.architecture import Architecture
from lakemill_training.parallel.boxes import Box

_STD = 0.02
_ROWS = 1024  # drawn at a time, so that a rank need not draw a whole matrix to get its part


class RandomWeights:
    """Draws weights by GPT-2's scheme: layers that add to the residual stream start smaller in a deeper model."""

    def __init__(self, model: Architecture, seed: int) -> None:
        self._shapes, self._layers, self._seed = model.shapes(), model.layers, seed

    def read(self, name: str, box: Box) -> Tensor:
        if len(box.shape) == 1:
            return torch.full(box.shape, 0.0 if name.endswith(".bias") else 1.0)
        std = _STD / math.sqrt(2 * self._layers) if name.endswith(("out.weight", "down.weight")) else _STD
        parts = []
        for first in range(box.start[0] // _ROWS * _ROWS, box.start[0] + box.shape[0], _ROWS):
            rows = Box.whole(self._shapes[name]).narrow(0, first, first + _ROWS)
            generator = torch.Generator().manual_seed(int(digest([self._seed, name, first])[:15], 16))
            if wanted := rows.overlap(box):
                parts.append(torch.randn(rows.shape, generator=generator, dtype=torch.float32)[wanted.within(rows)])
        return torch.cat(parts) * std
