"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

log = logging.getLogger(__name__)
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LINES = 15
# How the log's lines begin that an orchestrator shows beside its task.
RUN_URL_HEADING, TRAINING = "MLflow run: ", "Training"


class Report(Protocol):
    def __call__(self, done: int, note: str = "", total: int | None = None) -> None:
        """Say how much is done in all, and correct the total if it has become known."""


class _Lines:
    def __init__(self, title: str, total: int | None) -> None:
        self._title, self._total, self._last = title, total, time.monotonic()
        self._first: tuple[float, int] | None = None  # a report, from which the pace is measured

    def __call__(self, done: int, note: str = "", total: int | None = None) -> None:
        now, self._total = time.monotonic(), total or self._total
        since, done_then = self._first = self._first or (now, done)
        if now - self._last < _SECONDS_BETWEEN_LINES:
            return
        self._last = now
        if self._total and self._total > done > done_then:
            left = timedelta(seconds=round((self._total - done) * (now - since) / (done - done_then)))
            note = f"({left} left) {note}"
        log.info("%s: %s/%s %s", self._title, f"{done:,}", f"{self._total:,}" if self._total else "?", note)


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Report]:
    if not console.is_terminal:
        yield _Lines(title, total)
        return
    columns = (
        TextColumn("  {task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, note="")
        yield lambda done, note="", total=None: bar.update(task, completed=done, note=note, total=total)
