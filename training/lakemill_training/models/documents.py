"""Causal attention that stays within each document of a packed sequence. No sequence x sequence matrix is built.

On a GPU in a 16-bit type, one variable-length FlashAttention kernel takes all the documents. Anywhere else, the tiled
causal kernel is called for each document in turn.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# All but the fallback, which builds the sequence x sequence matrix.
_TILED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend over whole sequences. Each tensor, and the result, is [sequence, batch, heads, head_dim]."""
    q, k, v = (y.permute(1, 2, 0, 3) for y in (q, k, v))
    with sdpa_kernel(_TILED):
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
    return mixed.permute(2, 0, 1, 3)


@dataclass(frozen=True)
class DocumentBounds:
    """The documents of a micro-batch, one sample after the other."""

    lengths: list[int]
    device: torch.device

    @classmethod
    def of(cls, positions: Tensor, device: torch.device) -> Self:
        """`positions` are [batch, sequence] and on the host, so that finding the bounds waits for no device."""
        return cls(np.diff(np.flatnonzero(positions.numpy() == 0), append=positions.numel()).tolist(), device)

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """As `causal_attention`, within each document."""
        length, batch = q.shape[:2]
        q, k, v = (y.transpose(0, 1).flatten(0, 1) for y in (q, k, v))  # [tokens, heads, head_dim]
        has_kernel = q.is_cuda and q.itemsize == 2 and q.shape[2] % 8 == 0 and q.shape[2] <= 256
        mixed = self.all_at_once(q, k, v) if has_kernel else self._one_by_one(q, k, v)
        return mixed.unflatten(0, (batch, length)).transpose(0, 1)

    def all_at_once(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        if (repeats := q.shape[1] // k.shape[1]) > 1:  # before torch 2.13, it takes no shared heads
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        longest = max(self.lengths)
        mixed = varlen_attn(q, k, v, self._offsets, self._offsets, longest, longest, window_size=(-1, 0))
        assert isinstance(mixed, Tensor)
        return mixed

    def _one_by_one(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        documents = zip(*(y.unsqueeze(1).split(self.lengths) for y in (q, k, v)), strict=True)
        return torch.cat([causal_attention(*document) for document in documents]).squeeze(1)

    @cached_property
    def _offsets(self) -> Tensor:
        return upload(torch.tensor([0, *self.lengths]).cumsum(0, dtype=torch.int32), self.device)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory is only queued; from any other, the host would wait for the device."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values
