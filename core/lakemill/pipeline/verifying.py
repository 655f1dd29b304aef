"""`lakemill verify`: checking that everything under `home` is there and whole."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from lakemill import extras, secrets
from lakemill.config import Config
from lakemill.errors import LakemillError
from lakemill.pipeline.checks import erasures, model_records, place, records, registry, results
from lakemill.providers.loading import load_etl
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home
from lakemill.storage.problems import Depth, Problem, Survey
from lakemill.storage.records import DamagedFile, Unreadable

log = logging.getLogger(__name__)


class Finding(Record):
    what: str
    remedy: str

    @classmethod
    def of(cls, problem: Problem) -> "Finding":
        return cls(what=problem.what, remedy=problem.remedy)


class Verdict(Record):
    ok: bool
    problems: list[Finding]


@dataclass(frozen=True)
class Check:
    name: str
    problems: Callable[[Survey], Iterator[Problem]]
    least: Depth = Depth.QUICK

    def find(self, home: Home, depth: Depth) -> list[Problem]:
        """List the problems. What could not be checked is one too, so that it never counts as sound."""
        found: list[Problem] = []
        try:
            found.extend(self.problems(Survey(home, depth)) if depth >= self.least else ())
        except LakemillError as error:
            found.append(Problem(f"Could not check {self.name}.", str(error)))
        return found


def _tables(survey: Survey) -> Iterator[Problem]:
    """A quick check leaves the tables out on a machine that cannot write to them either."""
    home = survey.home
    if (home.warehouse / home.config.name).exists() and (survey.depth > Depth.QUICK or not extras.missing("etl")):
        yield from load_etl().table_problems(survey)


PLACE = Check("the home's place", place.problems)
ERASURES = Check("the erasures", erasures.problems)
# In the order in which `repair` mends: each may draw on what those before it vouch for, and on the runs' records.
CONTENTS = (
    Check("the model records", model_records.problems),
    Check("the registry", registry.problems),
    Check("the tables", _tables),
    Check("the stages' results", results.problems, Depth.FULL),
    Check("the runs", records.problems, Depth.FULL),
)


def find_problems(home: Home, depth: Depth) -> list[Problem]:
    """Check a home, beside any work on it. A file that a writer replaced meanwhile passes a second look."""
    if elsewhere := PLACE.find(home, depth):
        return elsewhere  # all else would be about the files at its old place
    if not home.pipeline.exists():
        return []
    problems: list[Problem] = []
    for check in (ERASURES, *CONTENTS):
        if first := {problem.what for problem in check.find(home, depth)}:
            problems += [problem for problem in check.find(home, depth) if problem.what in first]
    return problems


def verify(config: Config, deep: bool = False) -> Verdict:
    problems = find_problems(Home(config), Depth.DEEP if deep else Depth.FULL)
    return Verdict(ok=not problems, problems=[Finding.of(problem) for problem in problems])


def require_sound(home: Home, doing: str) -> None:
    """Refuse to delete anything from a home in which anything is wrong, since the rest may be what mends it."""
    _refuse(doing, find_problems(home, Depth.FULL))


def check_before_work(home: Home, doing: str) -> list[Problem]:
    """Make the quick checks. Refuses if work could lose rows or go wrong, and warns of the rest and returns it."""
    problems = find_problems(home, Depth.QUICK)
    _refuse(doing, [problem for problem in problems if problem.stops_runs])
    for problem in problems:
        log.warning("%s %s", problem.what, problem.remedy)
    return problems


def diagnose(home: Home, error: BaseException) -> DamagedFile | None:
    """Look for a damaged file behind an error that names none, such as a library's failure to parse it."""
    if isinstance(error, KeyboardInterrupt) or (isinstance(error, LakemillError) and not isinstance(error, Unreadable)):
        return None
    with suppress(Exception):  # the first error is the one to report
        if problems := [problem for problem in find_problems(home, Depth.FULL) if problem.mend]:
            headline = secrets.scrub(str(error)).strip().partition("\n")[0][:200]
            return DamagedFile(f"{_first(problems)} That may be why this failed ({type(error).__name__}: {headline}).")
    return None


def _first(problems: list[Problem]) -> str:
    more = f" `lakemill verify` lists {len(problems) - 1:,} more." * (len(problems) > 1)
    return f"{problems[0].what} {problems[0].remedy}{more}"


def _refuse(doing: str, problems: list[Problem]) -> None:
    if problems:
        raise DamagedFile(f"Cannot start {doing}. {_first(problems)}")
