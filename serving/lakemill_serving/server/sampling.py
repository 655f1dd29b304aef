"""Choosing the next token. Each sequence draws from its own generator, so its neighbours in a batch do not matter."""

import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    top_p: float = 1.0
    seed: str | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class Sampler:
    def __init__(self, settings: SamplingParams) -> None:
        self._settings = settings
        self._random = random.Random(settings.seed)
        self._counts: Counter[int] = Counter()

    def choose(self, logits: Tensor) -> int:
        logits, temperature = self._adjusted(logits), self._settings.temperature
        token = int(logits.numpy().argmax())  # many times faster than torch's, and it finds a NaN too
        if not logits[token].isfinite():
            raise FloatingPointError("the model computed NaN or infinity")
        if temperature >= _GREEDY_BELOW:
            token = self._draw(torch.softmax(logits / temperature, 0))
        self._counts[token] += 1
        return token

    def _adjusted(self, logits: Tensor) -> Tensor:
        settings = self._settings
        shifts = dict(settings.logit_bias)
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in self._counts.items():
                shifts[token] = shifts.get(token, 0.0) - settings.presence_penalty - count * settings.frequency_penalty
        if not shifts:
            return logits
        return logits.index_add(0, torch.tensor(list(shifts)), logits.new_tensor(list(shifts.values())))

    def _draw(self, probabilities: Tensor) -> int:
        if self._settings.top_p < 1:
            probabilities = _nucleus(probabilities, self._settings.top_p)
        totals = probabilities.cumsum(0, dtype=torch.float64)
        return int(torch.searchsorted(totals, self._random.random() * totals[-1], right=True))


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Zero all but the fewest tokens that add up to `top_p`."""
    # The tokens below this floor hold less than 1 - top_p together, so they need no sorting.
    floor = min((1 - top_p) / len(probabilities), float(probabilities.max()))
    likely = probabilities[probabilities >= floor].numpy()
    likely.sort()
    descending = likely[::-1]
    last = min(int(descending.cumsum(dtype="float64").searchsorted(top_p)), len(descending) - 1)
    return probabilities * (probabilities >= float(descending[last]))
