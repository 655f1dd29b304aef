"""The erasures' records. They are the blocklist, so no run or repair goes on without them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

from lakemill.errors import UsageError
from lakemill.lineage.erasures import Erasure, erasure_files, stored_erasure_ids, write_erasure
from lakemill.pipeline.runs import Run
from lakemill.registry.history import actor
from lakemill.storage.home import Home
from lakemill.storage.problems import Problem, Repairs, Survey
from lakemill.storage.records import read_hint


def problems(survey: Survey) -> Iterator[Problem]:
    home = survey.home
    for erasure_id in _known_ids(home):
        files = erasure_files(home, erasure_id)
        record, spare = (read_hint(file, Erasure) for file in files)
        flawed = files[1] if record else files[0]
        what = f"{flawed} is {'damaged' if flawed.exists() else 'missing'}."
        if record and (spare or not record.has_spare):
            continue
        if whole := record or spare:
            yield Problem(what, "restores it from its twin", partial(_restore, whole))
        else:
            remedy = (
                "Restore it from a backup. Without it, the documents that it erased would be ingested again. To accept "
                f"that, run `lakemill repair --yes --forget-erasure {erasure_id}`, and then erase them again."
            )
            yield Problem(f"{what} It lists what erasure {erasure_id} keeps out.", remedy, stops_runs=True)


def forget(repairs: Repairs, erasure_id: str) -> None:
    """Put an empty record in place of one that is beyond recovery, as the user has asked."""
    home = repairs.home
    files = erasure_files(home, erasure_id) if erasure_id in _known_ids(home) else ()
    if not files or any(read_hint(file, Erasure) for file in files):
        raise UsageError(f"No record of an erasure {erasure_id} is beyond recovery. Leave --forget-erasure out.")
    repairs.note_lost(
        f"The blocklist of erasure {erasure_id}. Its documents come back when their files or messages are read again. "
        "`lakemill data dump rejects` shows their origins, with the reason `erased`: erase them again when they do."
    )
    for file in files:
        repairs.set_aside(file)
    now, reason = datetime.now(UTC), "Its record was lost, and `lakemill repair` was told to forget it."
    write_erasure(
        home,
        Erasure(id=erasure_id, started=now, finished=now, by=actor(), reason=reason, selector="", rows=[], keys=[]),
    )


def _known_ids(home: Home) -> list[str]:
    """List the erasures that left a file, or that a run has seen."""
    return sorted({*stored_erasure_ids(home), *(each for run in Run.newest_first(home) for each in run.spec.erasures)})


def _restore(erasure: Erasure, repairs: Repairs) -> None:
    write_erasure(repairs.home, erasure)
