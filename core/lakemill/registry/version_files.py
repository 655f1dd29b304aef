"""Checking a version's files in MLflow, and mending them from the copy that training left."""

from collections.abc import Iterator
from functools import partial

from lakemill.registry.model_records import ModelRecord
from lakemill.registry.registry import CHAMPION, WEIGHTS, Registry, Version, source_path
from lakemill.registry.weights import weights_flaws
from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill.storage.problems import Flaw, Problem, Repairs, Survey, copy_file

# What makes the folder an MLflow model. These are alike in all versions.
_WRAPPER = ("MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt", "code/lakemill_generation.py")


def model_folder(home: Home, version: Version) -> Location | None:
    """Find a version's MLflow model, unless a server keeps it."""
    source = source_path(version.source)
    return home.locate(source) if source.startswith(("/", f"{home.root}/")) else None


def model_problems(survey: Survey, version: Version, record: ModelRecord | None) -> Iterator[Problem]:
    folder = model_folder(survey.home, version)
    if folder is None or version.model_id is None:
        return
    digests = record.trained.digests if record else {}
    export = survey.home.locate(record.trained.export) if record else None
    for name, flaw in weights_flaws(survey, folder / WEIGHTS, digests).items():
        spare = export / name if export and (export / name).exists() else None
        if export and name in weights_flaws(survey, export, digests):
            spare = None
        yield _problem(version, folder / WEIGHTS / name, flaw, spare, is_needed=True)
    for name in _WRAPPER:
        if found := _wrapper_flaw(survey, folder / name):
            others = (model_folder(survey.home, each) for each in Registry(survey.home).versions() if each.model_id)
            spares = (other / name for other in others if other and (other / name).exists())
            spare = next((file for file in spares if not _wrapper_flaw(survey, file)), None)
            yield _problem(version, folder / name, found, spare, is_needed=False)


def _wrapper_flaw(survey: Survey, file: Location) -> Flaw | None:
    if not file.exists():
        return survey.flaw(file.uri)
    content = file.read_bytes()
    return None if content and (file.name != "MLmodel" or b"\nutc_time_created:" in content) else "damaged"


def _problem(version: Version, file: Location, flaw: Flaw, spare: Location | None, *, is_needed: bool) -> Problem:
    what = f"{file}, of version {version.number}, is {flaw}."
    if spare:
        return Problem.of(what, flaw, f"copies it from {spare}", lambda repairs: copy_file(spare, file))
    loss = f"Version {version.number} no longer loads" + ("" if is_needed else " through `mlflow.pyfunc`")
    outlook = "gives the file up, as there is no other copy. Restore it from a backup if you have one"
    return Problem.of(what, flaw, outlook, partial(_give_up, version, file, loss, is_needed))


def _give_up(version: Version, file: Location, loss: str, is_needed: bool, repairs: Repairs) -> None:
    if is_needed and CHAMPION in version.aliases:  # the gate could never score it
        repairs.note_lost(f"Version {version.number} is champion no more. Choose one with `lakemill models promote`.")
        Registry(repairs.home).set_alias(CHAMPION, None)
    repairs.note_lost(f"{file}. {loss}.", written_off=file.uri)
    repairs.set_aside(file)
