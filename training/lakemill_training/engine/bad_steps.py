"""Which steps are skipped, and when skipping no longer helps. Every rank sees the same figures, and decides alike."""

import json
import math
from collections import deque
from collections.abc import Callable, Collection
from statistics import median

from lakemill.config.training import Train
from lakemill.errors import LakemillError
from lakemill_training.engine.metrics import SKIPPED
from lakemill_training.engine.trainer import StepResult

_NORM_STEPS, _FEWEST_NORMS = 50, 10  # a usual gradient norm is the median of so many steps
_LIMIT_STEPS = 100  # over which `train.max_skipped_steps` counts


class Diverged(LakemillError):
    def __init__(self, step: int, cause: str, first_bad_step: int) -> None:
        super().__init__(f"Training diverged at step {step}: {cause}.")
        self.first_bad_step = first_bad_step


class BadSteps:
    """`history` has the metrics line of each step already taken. `rehearse` runs a step again, without learning.

    A new phase may have gradients of another size, so what is usual is found afresh from each of `phase_starts`.
    """

    def __init__(
        self,
        train: Train,
        history: list[str],
        rehearse: Callable[[int], StepResult],
        phase_starts: Collection[int] = (),
    ) -> None:
        self._train, self._rehearse, self._phase_starts = train, rehearse, phase_starts
        self._norms: deque[float] = deque(maxlen=_NORM_STEPS)
        self._skipped: list[int] = []
        self._last_good = 0
        for line in map(json.loads, history):
            self._note(line["step"], line.get("grad_norm", math.nan), skipped=SKIPPED in line)

    @property
    def norm_limit(self) -> float:
        ratio = self._train.skip_grad_ratio
        return ratio * median(self._norms) if ratio and len(self._norms) >= _FEWEST_NORMS else math.inf

    def check(self, step: int, result: StepResult) -> str | None:
        """Record a step. If it was skipped, say why, or raise Diverged if the fault is not that batch's alone."""
        usual = median(self._norms) if result.skipped and self._norms else math.nan
        self._note(step, result.grad_norm, skipped=result.skipped)
        if not result.skipped:
            return None
        cause = f"the loss is {result.loss:.4g} and the gradient norm is {result.grad_norm:.4g}"
        if result.finite:
            cause += f", where {usual:.4g} is usual"
        recent = [each for each in self._skipped if each > step - _LIMIT_STEPS]
        if self._weights_are_broken(step, result):
            raise Diverged(step, cause, recent[0])
        if len(recent) > (most := self._train.max_skipped_steps):
            count = f"That makes {len(recent)} bad steps since step {recent[0]}, and train.max_skipped_steps is {most}"
            raise Diverged(step, f"{cause}. {count}", recent[0])
        return f"Step {step} is skipped: {cause}."

    def _weights_are_broken(self, step: int, result: StepResult) -> bool:
        """Tell bad weights from a bad batch: they fail on the last batch that they learned from, too."""
        if not self._last_good:
            return step == self._train.steps
        return not result.finite and not self._rehearse(self._last_good).finite

    def _note(self, step: int, norm: float, *, skipped: bool) -> None:
        if skipped:
            self._skipped.append(step)
        else:
            self._norms.append(norm)
            self._last_good = step
        if step + 1 in self._phase_starts:
            self._norms.clear()
