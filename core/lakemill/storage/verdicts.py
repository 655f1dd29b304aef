"""What scoring one model, comparing two, and ranking several gives."""

import json
from typing import Any

from lakemill.storage.artifacts import Record

CHECK_HEADINGS = ("check", "metric", "against", "its score", "challenger", "change (interval)", "verdict")


class ModelScores(Record):
    """One model's scores on a config's suites. A suite that the pipeline lacks has none."""

    model: str
    version: int | None
    bits_per_byte: float | None  # on the held-out text
    by_source: dict[str, float]
    reference: float | None  # bits per byte
    tasks: dict[str, dict[str, float]]  # each task's metrics


class Check(Record):
    """One of the gate's checks. One that could not be computed has no scores, and has not passed."""

    name: str
    passed: bool
    against: str  # whose score `a` is, such as "version 3", "the base model" or "guessing"
    metric: str
    higher_is_better: bool = False
    a: float | None = None
    b: float | None = None  # the challenger's
    interval: tuple[float, float] | None = None  # of b - a
    items: int = 0  # documents or questions
    reason: str

    def cells(self) -> list[str]:
        """Spell the check as a row of a table that has CHECK_HEADINGS."""
        if self.a is None or self.b is None or self.interval is None:
            return [self.name, self.metric, self.against, "", "", "", "not computed"]
        change = f"{self.b - self.a:+.4f} ({self.interval[0]:+.4f} to {self.interval[1]:+.4f})"
        verdict = "passed" if self.passed else "failed"
        return [self.name, self.metric, self.against, f"{self.a:.4f}", f"{self.b:.4f}", change, verdict]


class Judgement(Record):
    """What the checks say of a challenger."""

    passed: bool
    reason: str
    checks: list[Check] = []
    unchecked: list[str] = []  # each is a name, a colon and why


class Ranked(Record):
    """One combination of an experiment. Its scores are means over its seeds."""

    name: str
    set: dict[str, Any]
    bits_per_byte: float
    behind_best: tuple[float, float] | None  # the interval of its bits per byte less the best one's; None for that one
    by_seed: list[float]
    reference: float | None
    tasks: dict[str, float]  # each task's main metric
    export: str  # of the first seed

    def cells(self) -> list[str]:
        values = [value if isinstance(value, str) else json.dumps(value) for value in self.set.values()]
        behind = "{:+.4f} to {:+.4f}".format(*self.behind_best) if self.behind_best else "best"
        others = [f"{score:.4f}" for score in (self.reference, *self.tasks.values()) if score is not None]
        return [self.name, *values, f"{self.bits_per_byte:.4f}", behind, *others]


class Ranking(Record):
    variants: list[Ranked]  # best first
    documents: int
    confidence: float  # of each bound of an interval

    def headings(self) -> list[str]:
        best = self.variants[0]
        others = ["reference"] * (best.reference is not None) + list(best.tasks)
        return ["variant", *best.set, "bits per byte", "behind the best", *others]

    def conclusion(self) -> str:
        best, *others = self.variants
        if not others:
            return f"{best.name} has nothing to be compared with."
        close = [each.name for each in others if each.behind_best and each.behind_best[0] <= 0]
        lead = f"its lead over {', '.join(close)} could be chance" if close else "its lead is beyond chance"
        seeds = " With one seed, that covers only the choice of documents: add --seeds 3." * (len(best.by_seed) == 1)
        return f"{best.name} is best, and {lead} at {self.confidence:.0%} confidence.{seeds}"
