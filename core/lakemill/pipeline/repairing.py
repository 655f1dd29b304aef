"""`lakemill repair`: mending what `verify` finds, and saying what is beyond that."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack

from lakemill.config import Config
from lakemill.errors import LakemillError
from lakemill.pipeline.checks import erasures
from lakemill.pipeline.graph import STAGES
from lakemill.pipeline.turns import nobody_at
from lakemill.pipeline.verifying import CONTENTS, ERASURES, PLACE, Check, Finding, find_problems
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home
from lakemill.storage.problems import Depth, Repairs

log = logging.getLogger(__name__)

_ROUNDS = 8  # one mend may uncover the next problem, as a catalog does its tables' files


class Repaired(Record):
    ok: bool  # nothing is left to mend
    mended: list[str] = []
    lost: list[str] = []  # what is beyond recovery
    problems: list[Finding]  # those that remain


def repair(config: Config, deep: bool = False, forget_erasures: Sequence[str] = ()) -> Repaired:
    home, depth = Home(config), Depth.DEEP if deep else Depth.FULL
    repairs = Repairs(home)
    failures = _mend(PLACE, repairs, depth)
    if not PLACE.find(home, depth) and home.pipeline.exists():
        with ExitStack() as leases:
            for stage in STAGES:
                leases.enter_context(nobody_at(home, stage.name, "a repair"))
            leases.enter_context(home.lease("champion", "a repair", wait=False))
            for erasure_id in forget_erasures:
                erasures.forget(repairs, erasure_id)
            failures |= _mend(ERASURES, repairs, depth)
            # Without a blocklist, reading rows again would bring erased ones back.
            for check in () if ERASURES.find(home, depth) else CONTENTS:
                failures |= _mend(check, repairs, depth)
    left = [Finding(what=each.what, remedy=failures.get(each.what, each.remedy)) for each in find_problems(home, depth)]
    return Repaired(ok=not left, mended=repairs.record.mended, lost=repairs.record.lost, problems=left)


def _mend(check: Check, repairs: Repairs, depth: Depth) -> dict[str, str]:
    """Mend what one check finds, until it finds nothing new. Returns the error of each mend that failed."""
    tried: set[str] = set()
    failures = {}
    for _ in range(_ROUNDS):
        fresh = [problem for problem in check.find(repairs.home, depth) if problem.mend and problem.what not in tried]
        for problem in fresh:
            assert problem.mend
            tried.add(problem.what)
            log.info("Mending: %s", problem.what)
            try:
                problem.mend(repairs)
                repairs.note_mended(problem.what)
            except LakemillError as error:
                failures[problem.what] = str(error)
        if not fresh:
            break
    return failures
