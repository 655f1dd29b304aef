"""The `promote` stage's decision, as its outputs, the version's tags and `gate.json` hold it."""

from typing import Any, Self

from pydantic import Field

from lakemill.storage.artifacts import Record
from lakemill.storage.verdicts import Check, Judgement
from lakemill_serving.evaluation.held_out import NEW, OLD

_LONGEST_TAG = 4900  # MLflow's limit is 5,000


class ScorePair(Record):
    """The challenger's bits per byte, and those of the model that it had to beat, on the same documents."""

    challenger: float
    champion: float


class Verdict(Record):
    """The gate's decision, with the figures that it rests on."""

    promoted: bool
    reason: str
    checks: list[Check] = []
    unchecked: list[str] = []
    page: str = Field("", exclude=True)  # it quotes documents, so it is stored only where erasure blanks it
    # The rest repeats the checks of held-out text, in the shape that programs written for the first release read.
    against: int | None = None
    overall: ScorePair | None = None
    least_improvement: float | None = None  # the bootstrap's lower bound, in bits per byte
    groups: dict[str, ScorePair] = {}

    @classmethod
    def of(cls, judgement: Judgement, champion: int | None, page: str) -> Self:
        pairs = {
            check.name: ScorePair(challenger=check.b, champion=check.a)
            for check in judgement.checks
            if champion is not None and check.a is not None and check.b is not None
        }
        first = judgement.checks[0]
        return cls(
            promoted=judgement.passed,
            reason=judgement.reason,
            checks=judgement.checks,
            unchecked=judgement.unchecked,
            page=page,
            against=champion,
            overall=pairs.get(first.name),
            least_improvement=-first.interval[1] if first.interval and champion is not None else None,
            groups={name: pair for name, pair in pairs.items() if name in (OLD, NEW) or name.startswith("source ")},
        )

    @property
    def is_final(self) -> bool:
        """Whether judging again could give nothing else. A check that could not be computed may be next time."""
        return all(check.b is not None for check in self.checks)

    def outputs(self) -> dict[str, Any]:
        return {name: value for name, value in self.model_dump(mode="json").items() if value is not None}

    def tags(self) -> dict[str, str]:
        tags = {"gate.verdict": "promoted" if self.promoted else "refused", "gate.reason": self.reason[:_LONGEST_TAG]}
        if self.overall:
            tags |= {
                "gate.against_version": str(self.against),
                "gate.bits_per_byte": f"{self.overall.challenger:.6f}",
                "gate.champion_bits_per_byte": f"{self.overall.champion:.6f}",
                "gate.least_improvement": f"{self.least_improvement:.6f}",
            }
        return tags
