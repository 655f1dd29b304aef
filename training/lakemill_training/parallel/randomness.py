"""The random state behind dropout. It is tracked by position and never advanced, so there is none to save or rewind.

Each element's fate is a hash of the seed, the sample's number, the place in the model, the token's position and the
channel. Ranks that hold the same element therefore agree, ranks that hold different ones are independent, and
recomputation, a resumed run and any other layout all draw the same masks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lakemill.indexed.spans import hashes

_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)  # MurmurHash3's, as int32


def sample_keys(seed: int, samples: Sequence[int]) -> Tensor:
    return torch.from_numpy(hashes(np.asarray(samples), seed, "dropout").astype(np.int32))


def _mix(bits: Tensor) -> Tensor:
    for multiplier in _MULTIPLIERS:
        bits = (bits >> 16).bitwise_and_(0xFFFF).bitwise_xor_(bits).mul_(multiplier)
    return bits


@dataclass(frozen=True)
class RandomTracker:
    """The randomness of one micro-batch on one rank."""

    rate: float
    keys: Tensor | None  # [batch], from `sample_keys`
    first_position: int  # of this rank's part of the sequence

    def after(self, sites: int) -> "RandomTracker":
        """Skip `sites` dropout sites. The offset lies in a tensor, so that all blocks share one compiled graph."""
        return replace(self, keys=self.keys + sites) if self.rate and self.keys is not None else self

    def dropout(self, x: Tensor, site: int) -> Tensor:
        """Apply dropout to `x`, [sequence, batch, channels]. `site` numbers the dropouts of the whole model."""
        if not self.rate:
            return x
        assert self.keys is not None
        positions = torch.arange(x.shape[0], dtype=torch.int32, device=x.device) + self.first_position
        channels = torch.arange(x.shape[2], dtype=torch.int32, device=x.device)
        tokens = _mix(_mix(self.keys + site) + positions.unsqueeze(1))
        bits = _mix(tokens.unsqueeze(2) ^ _mix(channels))
        return x.masked_fill(bits < int(self.rate * 2**32) - 2**31, 0) / (1 - self.rate)
