"""Each score across all of a pipeline's versions, laid out as a chart."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from lakemill.registry.model_records import all_model_records
from lakemill.registry.registry import Registry
from lakemill.storage.home import Home
from lakemill.storage.suites import Suites
from lakemill_serving.evaluation.contenders import BASE_NAME
from lakemill_serving.evaluation.measuring import Measured
from lakemill_serving.evaluation.scores import TaskScores
from lakemill_serving.release.checks import BITS_PER_BYTE, HELD_OUT, REFERENCE
from lakemill_serving.release.gate import Comparison

_MOST_LABELS = 8


def round_ticks(low: float, high: float) -> list[float]:
    """Choose round values for an axis, from below `low` to above `high`."""
    rough = max(high - low, abs(high) / 100, 1e-3) / 3
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / step)
    return [round(step * index, 6) for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


@dataclass(frozen=True)
class Point:
    version: int
    value: float
    refused: bool


@dataclass(frozen=True)
class Trend:
    """One score of each version. `x` and `y` place a version and a value between 0 and 1."""

    title: str
    note: str
    points: list[Point]
    base: float | None

    def x(self, version: int) -> float:
        first, last = self.points[0].version, self.points[-1].version
        return (version - first) / (last - first) if last > first else 0.5

    def y(self, value: float) -> float:
        ticks = self.ticks
        return (value - ticks[0]) / (ticks[-1] - ticks[0])

    @property
    def ticks(self) -> list[float]:
        values = [point.value for point in self.points] + ([] if self.base is None else [self.base])
        return round_ticks(min(values), max(values))

    @property
    def labelled(self) -> list[int]:
        versions = [point.version for point in self.points]
        return versions[:: -math.ceil(len(versions) / _MOST_LABELS)]


def trends(home: Home, suites: Suites, comparison: Comparison, *, decides: bool) -> list[Trend]:
    """Chart the versions' recorded scores. One on other reference text or other questions is left out.

    If the comparison `decides`, its judgement is the challenger's verdict, which the registry does not hold yet.
    """
    records = {record.model_id: record for record in all_model_records(home)}
    versions = Registry(home).versions()[::-1] if records else []
    refused = {version.number: version.tags.get("gate.verdict") == "refused" for version in versions}
    if decides and (challenger := comparison.challenger.contender.version):
        refused[challenger] = not comparison.judgement.passed
    values: dict[str, dict[int, float]] = {}
    for version in versions:
        if record := records.get(version.model_id or ""):
            scores, ids = record.evaluated, record.evaluated.suites
            found = {HELD_OUT: scores.bits_per_byte}
            if scores.reference is not None and ids.get("reference") == suites.reference_id:
                found[REFERENCE] = scores.reference
            for task in suites.tasks:
                if ids.get("tasks", {}).get(task.name) == task.content_id:
                    found[f"task {task.name}"] = scores.tasks[task.name][task.metric]
            for name, value in found.items():
                values.setdefault(name, {})[version.number] = value

    base: dict[str, float] = {}
    for measured in filter(None, (comparison.challenger, comparison.rival, comparison.base)):
        number = measured.contender.version
        for name, value in _suite_scores(measured, suites):
            if number is not None:
                values.setdefault(name, {})[number] = value
            elif measured.contender.name == BASE_NAME:
                base[name] = value

    notes = {
        HELD_OUT: f"{BITS_PER_BYTE}, each on the documents of its own run; lower is better",
        REFERENCE: f"{BITS_PER_BYTE}; lower is better",
        **{f"task {task.name}": task.metric for task in suites.tasks},
    }
    return [
        Trend(name, note, [Point(n, v, refused.get(n, False)) for n, v in sorted(values[name].items())], base.get(name))
        for name, note in notes.items()
        if name in values
    ]


def _suite_scores(measured: Measured, suites: Suites) -> Iterator[tuple[str, float]]:
    if measured.reference and math.isfinite(measured.reference.bits_per_byte):
        yield REFERENCE, measured.reference.bits_per_byte
    for task in suites.tasks:
        if isinstance(scores := measured.tasks[task.name], TaskScores):
            yield f"task {task.name}", scores.metrics[task.metric]
