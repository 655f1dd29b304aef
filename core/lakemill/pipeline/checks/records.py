"""The records of runs, and the small files that only save work."""

from collections.abc import Iterator
from functools import partial

from lakemill.pipeline.cache import MANIFEST, Manifest
from lakemill.pipeline.graph import STAGES
from lakemill.pipeline.pins import read_pin, shared_folder
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.runs import RUN_FILE, Run, RunSpec, StageRecord
from lakemill.pipeline.stage_loading import load_stage
from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill.storage.problems import Problem, Repairs, Survey
from lakemill.storage.records import REPAIR, DamagedFile, read_hint, read_record


def problems(survey: Survey) -> Iterator[Problem]:
    home = survey.home
    for folder in home.runs.children():
        if what := _run_flaw(survey, folder):
            outlook = "sets the run's records aside; a new run finds the finished work again"
            yield Problem(what, outlook, partial(_set_aside, folder))
    hints = [*(home.pipeline / "ingested").children(), *shared_folder(home).children(), *home.repairs.children()]
    hints += [home.stages / spec.name / "latest.json" for spec in STAGES]
    damaged = [file for file in hints if survey.flaw(file.uri) == "damaged"]
    for file in [*damaged, *_damaged_manifests(home)]:
        yield Problem(f"{file} is damaged.", "sets the file aside; no data is lost with it", partial(_set_aside, file))


def unreadable_results(home: Home) -> list[Location]:
    """List the damaged files that may quote documents. An erasure cannot edit them, so it deletes them."""
    records = (file for folder in home.runs.children() for file in (folder / "stages").children())
    return [*(file for file in records if read_hint(file, StageRecord) is None), *_damaged_manifests(home)]


def _damaged_manifests(home: Home) -> list[Location]:
    files = (entry / MANIFEST for spec in STAGES for entry in StoredResults(home, spec.name).entries())
    return [file for file in files if read_hint(file, Manifest) is None and file.exists()]


def _run_flaw(survey: Survey, folder: Location) -> str | None:
    spec = read_hint(folder / RUN_FILE, RunSpec)
    if spec is None:
        if (folder / RUN_FILE).exists():
            return f"{folder / RUN_FILE} is damaged."
        return f"{folder / RUN_FILE} is missing." if (folder / "stages").children() else None
    run = Run(survey.home, spec)
    try:
        records = {name: read_record(file, StageRecord) for name, file in run.record_files().items()}
        if not any(record.done for record in records.values()):
            return None  # its pins are yet to be written
        for stage in run.planned:
            record = records.get(stage.name)
            if not (record and record.done) and stage.name not in spec.given:  # a finished stage needs its pin no more
                read_pin(run, stage.name, load_stage(stage).pin_format)
    except DamagedFile as error:
        return str(error).removesuffix(REPAIR).strip()
    damaged = (file for file in (folder / "pins").children() if survey.flaw(file.uri) == "damaged")
    return next((f"{file} is damaged." for file in damaged), None)


def _set_aside(place: Location, repairs: Repairs) -> None:
    repairs.set_aside(place)
