"""The gate's checks. Each compares a challenger's scores, B, with another model's, A, on the same items."""

import math

import numpy as np
from scipy.special import betaincinv, stdtrit

from lakemill.config.evaluation import Gate
from lakemill.storage.verdicts import Check
from lakemill_serving.evaluation.scores import TaskScores, TextScores

HELD_OUT, REFERENCE, GUESSING = "held-out text", "reference text", "guessing"
BITS_PER_BYTE = "bits per byte"

_RESAMPLES = 2000
_FEWEST_DOCUMENTS = 20  # below this, resampling whole documents says little, so passages are resampled
_WORSE_THAN_GUESSING = 0.05  # a model that has learnt nothing scores about as guessing does, and passes


def is_better(a: TextScores, b: TextScores, against: str, gate: Gate) -> Check:
    """Pass if B needs fewer bits for the held-out text, beyond chance."""
    check = _text_check(HELD_OUT, a, b, against, gate)
    if check.interval is None:
        return check
    figures = f"{b.bits_per_byte:.4f} bits per byte against {against}'s {a.bits_per_byte:.4f}"
    if not b.bits_per_byte < a.bits_per_byte:
        return _decided(check, False, f"Not better: {figures}.")
    if not check.interval[1] < 0:
        return _decided(check, False, f"The gain ({figures}) could be chance at {gate.confidence:.0%} confidence.")
    return _decided(check, True, f"Better: {figures}.")


def is_within(name: str, a: TextScores, b: TextScores, against: str, gate: Gate, limit_key: str) -> Check:
    """Pass if B's bits per byte are above A's by no more than the share that `limit_key` of the gate allows."""
    check, limit = _text_check(name, a, b, against, gate), getattr(gate, limit_key)
    if check.interval is None:
        return check
    change = b.bits_per_byte / a.bits_per_byte - 1
    if change <= 0:
        return _decided(check, True, f"It is {-change:.1%} better on {name} than {against}.")
    reason = f"It is {change:.1%} worse on {name} than {against}; gate.{limit_key} allows {limit:.1%}."
    return _decided(check, change <= limit, reason)


def beats_guessing(b: TextScores, vocabulary: int, gate: Gate) -> Check:
    """Pass unless B is clearly worse than a model that holds every token equally likely."""
    a = TextScores(b.tokens * math.log2(vocabulary), b.bytes, b.tokens, b.document)
    check = _text_check(HELD_OUT, a, b, GUESSING, gate)
    if check.interval is None:
        return check
    figures = f"{b.bits_per_byte:.4f} bits per byte, and guessing gives {a.bits_per_byte:.4f}"
    if check.interval[0] > _WORSE_THAN_GUESSING * a.bits_per_byte:
        return _decided(check, False, f"Worse than guessing: it has {figures}. Training diverged: lower train.lr.")
    return _decided(check, True, f"There was no champion to beat. It has {figures}.")


def keeps_task(name: str, metric: str, a: TaskScores, b: TaskScores, against: str, gate: Gate, tests: int = 1) -> Check:
    """Pass unless B's score has fallen by more than the limit, and by more than chance explains.

    The chance of a false alarm is shared among the verdict's `tests`, or each added task would refuse more good ones.
    """
    before, after, sign = np.array(a.values), np.array(b.values), 1 if b.higher_is_better else -1
    low, high = paired_interval(after - before, (1 - gate.confidence) / tests)
    fall, least_fall = sign * (before.mean() - after.mean()), -high if sign > 0 else low
    figures = f"{metric} on {name} is {after.mean():.3f} against {against}'s {before.mean():.3f}"
    allowed = f"gate.max_task_regression allows {gate.max_task_regression:g}"
    within = fall <= gate.max_task_regression + 1e-12  # 2 questions in 100 are within 0.02, whatever the rounding
    if within:
        reason = f"Its {figures}."
    elif least_fall > 0:
        reason = f"Its {figures}, over {len(after):,} questions; {allowed}."
    else:
        reason = f"Its {figures}, which could be chance over {len(after):,} questions."
    return Check(
        name=name,
        passed=bool(within or least_fall <= 0),
        against=against,
        metric=metric,
        higher_is_better=b.higher_is_better,
        a=before.mean(),
        b=after.mean(),
        interval=(low, high),
        items=len(after),
        reason=reason,
    )


def not_computed(name: str, metric: str, against: str, cause: str) -> Check:
    reason = f"The check of {name} could not be computed. {cause}"
    return Check(name=name, passed=False, against=against, metric=metric, reason=reason)


def paired_interval(changes: np.ndarray, tail: float) -> tuple[float, float]:
    """Bound the mean of the questions' changes. The truth lies beyond each bound with the probability `tail`, or less.

    Where answers are right or wrong, the mean is the share of questions that change, times the balance of gains among
    those. Each gets an exact interval, so zero lies outside just when McNemar's exact test says so. Other scores get
    Student's paired interval.
    """
    count = len(changes)
    if count == 1 or np.isin(changes, (-1, 0, 1)).all():
        gained, changed = int(np.count_nonzero(changes > 0)), int(np.count_nonzero(changes))
        shares, gains = _binomial_interval(changed, count, tail), _binomial_interval(gained, changed, tail)
        return min(share * (2 * gains[0] - 1) for share in shares), max(share * (2 * gains[1] - 1) for share in shares)
    margin = stdtrit(count - 1, 1 - tail) * changes.std(ddof=1) / math.sqrt(count)
    return float(changes.mean() - margin), float(changes.mean() + margin)


def _binomial_interval(hits: int, trials: int, tail: float) -> tuple[float, float]:
    """Bound a probability by Clopper and Pearson's method."""
    low = betaincinv(hits, trials - hits + 1, tail) if hits else 0
    high = betaincinv(hits + 1, trials - hits, 1 - tail) if hits < trials else 1
    return float(low), float(high)


def _text_check(name: str, a: TextScores, b: TextScores, against: str, gate: Gate) -> Check:
    """Fill in a check's figures. It has not passed until its caller decides so."""
    for scores, who in ((a, against), (b, "the challenger")):
        if not math.isfinite(scores.bits_per_byte):
            return not_computed(name, BITS_PER_BYTE, against, f"The score of {who} is not a number.")
    return Check(
        name=name,
        passed=False,
        against=against,
        metric=BITS_PER_BYTE,
        a=a.bits_per_byte,
        b=b.bits_per_byte,
        interval=bootstrap_interval(a, b, gate.confidence),
        items=len(np.unique(b.document)),
        reason="",
    )


def _decided(check: Check, passed: bool, reason: str) -> Check:
    return check.model_copy(update={"passed": bool(passed), "reason": reason})


def bootstrap_interval(a: TextScores, b: TextScores, confidence: float) -> tuple[float, float]:
    """Bound B's change in bits per byte, each side at this confidence. A resample scores both on the same units."""
    extra, size = b.bits - a.bits, b.bytes
    documents, owner = np.unique(b.document, return_inverse=True)
    if len(documents) >= _FEWEST_DOCUMENTS:
        extra, size = np.bincount(owner, extra), np.bincount(owner, size)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(extra), size=len(extra)) for _ in range(_RESAMPLES))
    low, high = np.quantile([extra[draw].sum() / size[draw].sum() for draw in draws], [1 - confidence, confidence])
    return float(low), float(high)
