"""What scoring one model, and comparing two, gives."""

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
