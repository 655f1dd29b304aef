"""The promotion gate: is the challenger better than the champion, and nowhere much worse?"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from lakemill.config.evaluation import Gate
from lakemill.storage.artifacts import Record

if TYPE_CHECKING:
    from lakemill_serving.evaluation.scoring import Scores

_RESAMPLES = 2000
_FEWEST_DOCUMENTS = 20  # below this, resampling whole documents says little, so passages are resampled


class ScorePair(Record):
    """The challenger's and the champion's bits per byte on the same documents."""

    challenger: float
    champion: float

    @property
    def change(self) -> float:
        """The challenger's relative change from the champion. Above 0 is worse."""
        return self.challenger / self.champion - 1


class Verdict(Record):
    """The gate's decision, with the figures that it rests on."""

    promoted: bool
    reason: str
    against: int | None = None
    overall: ScorePair | None = None
    least_improvement: float | None = None  # the bootstrap's lower bound, in bits per byte
    groups: dict[str, ScorePair] = {}


def judge(
    challenger: "Scores", champion: "Scores", groups: Mapping[str, np.ndarray], gate: Gate, against: int
) -> Verdict:
    """Decide whether the challenger replaces the champion, which is version `against`.

    `groups` are masks over the documents, such as a source's, on none of which the challenger may regress.
    """

    def pair(mask: np.ndarray | None) -> ScorePair:
        return ScorePair(challenger=challenger.bits_per_byte(mask), champion=champion.bits_per_byte(mask))

    overall = pair(None)
    pairs = {name: pair(mask) for name, mask in groups.items() if mask.any()}
    bound = _least_improvement(challenger, champion, gate.confidence)
    numbers = f"{overall.challenger:.4f} bits per byte against version {against}'s {overall.champion:.4f}"
    worst = max(pairs, key=lambda name: pairs[name].change, default=None)

    promoted = False
    if not overall.challenger < overall.champion:
        reason = f"Not better: {numbers}."
    elif worst is not None and pairs[worst].change > gate.max_source_regression:
        reason = (
            f"Better overall ({numbers}), but {pairs[worst].change:.1%} worse on {worst}; "
            f"gate.max_source_regression allows {gate.max_source_regression:.1%}."
        )
    elif not bound > 0:
        reason = f"The gain ({numbers}) could be chance at {gate.confidence:.0%} confidence."
    else:
        promoted, reason = True, f"Better: {numbers}."
    return Verdict(
        promoted=promoted, reason=reason, against=against, overall=overall, least_improvement=bound, groups=pairs
    )


def _least_improvement(challenger: "Scores", champion: "Scores", confidence: float) -> float:
    """Find the least gain, in bits per byte, that holds at this confidence.

    A one-sided bound from a paired bootstrap: each resample scores both models on the same units.
    """
    saved, size = champion.bits - challenger.bits, challenger.bytes
    if len(np.unique(challenger.document)) >= _FEWEST_DOCUMENTS:
        saved, size = np.bincount(challenger.document, saved), np.bincount(challenger.document, size)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(saved), size=len(saved)) for _ in range(_RESAMPLES))
    return float(np.quantile([saved[draw].sum() / size[draw].sum() for draw in draws], 1 - confidence))
