"""The housekeeping that a run does as it begins, so that every orchestrator has it and none needs a job for it.

Most runs only find that nothing is due, which takes a few reads.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from rich.filesize import decimal

from lakemill.errors import Interrupted
from lakemill.pipeline import failures
from lakemill.pipeline.garbage import Freed, collect, tidy
from lakemill.providers.loading import load_etl
from lakemill.storage.artifacts import Record
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.records import read_hint

log = logging.getLogger(__name__)

_COMMITS_BETWEEN = 10
_SPARE_RUNS = 0.1  # the share of keep.runs that may pile up, since clearing reads every record


class _LastUpkeep(Record):
    """How things stood after the last upkeep. Without this, the next run only looks sooner."""

    commits: int = 0  # to the tables, in all
    runs: int = 0
    tables_pending: bool = False  # merged files are yet to be freed, or more is to be merged
    collected: str = ""  # `_results` as the last whole `gc` found them


@dataclass
class _Report:
    freed: list[Freed] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def attempt(self, what: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Interrupted:
            raise
        except Exception as cause:
            error = failures.explain(cause)
            log.warning("Upkeep skipped %s: %s", what, error)
            self.skipped.append(f"skipped {what}: {str(error).splitlines()[0]}")

    def __str__(self) -> str:
        amounts = {
            "merged {:,} small files": sum(each.merged_files for each in self.freed),
            "cleared {:,} old run records": sum(each.cleared_runs for each in self.freed),
        }
        notes = [words.format(amount) for words, amount in amounts.items() if amount]
        if size := sum(sum(each.bytes_by_kind.values()) for each in self.freed):
            notes.append(f"freed {decimal(size)}")
        if busy := dict.fromkeys(name for each in self.freed for name in each.busy_stages):
            notes.append(f"skipped what is in use by {', '.join(busy)}")
        return ", ".join(notes + self.skipped)


def keep_up(home: Home) -> str:
    """Do the upkeep that is due, and say what was done and skipped. A failure is only reported."""
    report = _Report()
    report.attempt("tidying", lambda: _do_what_is_due(home, report))
    return str(report)


def _do_what_is_due(home: Home, report: _Report) -> None:
    file, keep, etl = home.cache / "upkeep.json", home.config.keep, load_etl()
    last = read_hint(file, _LastUpkeep) or _LastUpkeep()
    changes: dict[str, object] = {}
    if keep.auto_gc and (results := _results(home)) != last.collected:
        report.attempt("gc", lambda: report.freed.append(collect(home, False, in_a_run=True)))
        if report.freed and not report.freed[0].busy_stages:
            changes["collected"] = results
    if not report.freed and _tidying_is_due(home, last):
        report.freed.append(tidy(home))
    for freed in report.freed:
        changes["runs"] = len(home.runs.children())
        if freed.tables_done:
            changes |= {"commits": etl.table_history(home).commits, "tables_pending": bool(freed.merged_files)}
        file.write_bytes(last.model_copy(update=changes).model_dump_json().encode())


def _tidying_is_due(home: Home, last: _LastUpkeep) -> bool:
    runs, most = len(home.runs.children()), home.config.keep.runs
    if last.tables_pending or (runs > most and runs - last.runs >= most * _SPARE_RUNS):
        return True
    return abs(load_etl().table_history(home).commits - last.commits) >= _COMMITS_BETWEEN


def _results(home: Home) -> str:
    """Sum up what decides whether `gc` finds something new. Aliases move unseen, so the date is part of it."""
    folders = [*home.stages.children(), home.pipeline / "models"]
    names = [file.uri for folder in folders for file in folder.children()]
    return digest([names, home.config.keep.plain(), f"{datetime.now(UTC):%F}"])
