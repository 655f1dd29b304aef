"""One layer of a transformer: attention and an FFN, each after a norm and added to the residual stream."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lakemill_training.models.architecture import Architecture
from lakemill_training.models.attention import Rotation, SelfAttention
from lakemill_training.models.documents import DocumentBounds
from lakemill_training.parallel.layers import ParallelFFN
from lakemill_training.parallel.mesh import Mesh
from lakemill_training.parallel.randomness import RandomTracker

Compiler = Callable[[Any], Any]


def make_norm(model: Architecture, dtype: torch.dtype) -> nn.Module:
    return (nn.LayerNorm if model.traits.norm == "layer" else nn.RMSNorm)(model.hidden, model.norm_eps, dtype=dtype)


def _add_branch(x: Tensor, branch: Tensor, random: RandomTracker, site: int) -> Tensor:
    return x + random.dropout(branch, site)


class Block(nn.Module):
    def __init__(self, model: Architecture, mesh: Mesh, layer: int, recompute: bool, **options: Any) -> None:
        super().__init__()
        traits = model.traits
        self._layer, self._recompute = layer, recompute
        self.attention_norm = make_norm(model, options["dtype"])
        self.attention = SelfAttention(model, mesh, **options)
        self.ffn_norm = make_norm(model, options["dtype"])
        self.ffn = ParallelFFN(
            model.hidden, model.ffn_hidden, activation=traits.activation, bias=traits.other_biases, **options
        )
        self._whole, self._add_branch = Block._compute, _add_branch

    def forward(
        self, x: Tensor, rotary: Rotation | None, random: RandomTracker, bounds: DocumentBounds | None = None
    ) -> Tensor:
        arguments = (self, x, rotary, random.after(2 * self._layer), bounds)
        if self._recompute and self.training:
            return checkpoint(self._whole, *arguments, use_reentrant=False, preserve_rng_state=False)
        return self._whole(*arguments)

    def _compute(
        self, x: Tensor, rotary: Rotation | None, random: RandomTracker, bounds: DocumentBounds | None
    ) -> Tensor:
        x = self._add_branch(x, self.attention(self.attention_norm(x), rotary, bounds), random, 1)
        return self._add_branch(x, self.ffn(self.ffn_norm(x)), random, 2)

    def fuse(self, compiled: Compiler, *, whole: bool) -> None:
        """Compile the whole block, or only what lies between its products, so that collectives keep their overlap."""
        if whole:
            self._whole = compiled(self._whole)
            return
        self._add_branch = compiled(self._add_branch)
        self.attention._rotate = compiled(self.attention._rotate)
        self.ffn._activate = compiled(self.ffn._activate)
