"""What every method returns: numbers that can also be shown as a page or as a few lines of text."""

from abc import abstractmethod
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from lakemill_serving.interpret.pages import render

Grid = list[list[float]]


class ReportPart(BaseModel):
    """A frozen record: a report, or a value inside one."""

    model_config = ConfigDict(frozen=True)


class InspectReport(ReportPart):
    """The result of one `inspect` command."""

    _template: ClassVar[str]

    model: str
    warnings: list[str] = []

    def to_dict(self) -> dict[str, Any]:
        """The value that `--json` prints."""
        return self.model_dump(mode="json")

    def to_html(self) -> str:
        """A page that needs no other file and no network."""
        return render(self._template, self)

    @abstractmethod
    def __str__(self) -> str: ...


def by_head(grid: Grid) -> dict[str, float]:
    return {f"{layer}.{head}": value for layer, row in enumerate(grid) for head, value in enumerate(row)}


def largest(values: dict[str, float], count: int) -> list[tuple[str, float]]:
    return sorted(values.items(), key=lambda item: -abs(item[1]))[:count]
