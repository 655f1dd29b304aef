"""Recording each sample's loss, and flagging the steps whose loss stands out."""

import json
import math
from collections import deque
from collections.abc import Collection

import numpy as np

from lakemill.lineage.losses import SampleLosses
from lakemill.storage import Location
from lakemill_training.disk import writing_to
from lakemill_training.engine.metrics import SPIKE

_LEVEL_STEPS, _NOISE_STEPS = 10, 50
_DEVIATIONS, _LEAST_RISE = 5.0, 0.03
_MEDIAN_DIFFERENCE = 0.954  # of two draws from a normal distribution, in standard deviations


class LossRecorder:
    """Flags loss spikes, and saves each sample's loss in `folder`.

    `folder` is None on the ranks that only flag. `history` has the metrics line of each step already taken. A step of
    `phase_starts` reads another mixture, and is not compared with those before it.
    """

    def __init__(self, folder: Location | None, history: list[str], phase_starts: Collection[int] = ()) -> None:
        self._store = SampleLosses(folder) if folder else None
        self._steps, self._phase_starts = len(history), phase_starts
        phase = history[max((first - 1 for first in phase_starts if first <= len(history)), default=0) :]
        self._recent = deque((line["loss"] for line in map(json.loads, phase) if "loss" in line), _NOISE_STEPS)
        self._unsaved: list[np.ndarray] = []
        if self._store:
            self._store.forget_after(len(history))

    def add(self, loss: float, sample_losses: np.ndarray) -> dict[str, float]:
        """Record a step's losses, and return a spike metric if its loss stands out."""
        self._unsaved.append(sample_losses)
        self._steps += 1
        if self._steps in self._phase_starts:
            self._recent.clear()
        if not math.isfinite(loss):
            return {}
        rise = spike(np.array(self._recent), loss)
        self._recent.append(loss)
        return {SPIKE: rise} if rise else {}

    def save(self, step: int) -> None:
        """Write the unsaved losses. Call before each checkpoint, so that a resumed run finds every earlier step."""
        if self._store:
            with writing_to(self._store.folder, "the samples' losses in"):
                self._store.add(step, self._unsaved)
        self._unsaved = []


def spike(before: np.ndarray, loss: float) -> float:
    """The rise over the recent level if it is a spike, or else 0. Differences keep the trend out of the noise."""
    if len(before) < _LEVEL_STEPS:
        return 0.0
    level = float(np.median(before[-_LEVEL_STEPS:]))
    noise = float(np.median(np.abs(np.diff(before)))) / _MEDIAN_DIFFERENCE
    return loss - level if loss - level > max(_DEVIATIONS * noise, _LEAST_RISE * level) else 0.0
