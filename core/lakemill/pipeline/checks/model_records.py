"""The model records, which are made again from the records of the runs that trained them."""

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version as installed_version

from lakemill.config import Config
from lakemill.pipeline.runs import Run
from lakemill.registry.connection import Connection
from lakemill.registry.database import is_readable
from lakemill.registry.model_records import ModelRecord, model_record_files, record_file, write_model_record
from lakemill.registry.registry import Registry
from lakemill.storage import Location
from lakemill.storage.artifacts import Curated, Evaluated, Prepared, Registered, Tokenized, Trained, TrainingResult
from lakemill.storage.home import Home
from lakemill.storage.problems import Depth, Problem, Repairs, Survey
from lakemill.storage.records import read_hint


def problems(survey: Survey) -> Iterator[Problem]:
    home = survey.home
    flaws = {file: "damaged" for file in model_record_files(home) if read_hint(file, ModelRecord) is None}
    numbers: dict[Location, int] = {}
    if survey.depth > Depth.QUICK:
        numbers = _expected_files(home)
        flaws |= {file: "missing" for file in numbers if survey.flaw(file.uri) == "missing"}
    for file, flaw in flaws.items():
        version = f"version {numbers[file]}" if file in numbers else f"model {file.name.removesuffix('.json')}"
        record = from_runs(home, file.name.removesuffix(".json"))
        outlook = "makes it again from its run" if record else f"gives up the lineage of {version}"
        yield Problem(f"{file}, the record of {version}, is {flaw}.", outlook, partial(_mend, file, version, record))


def from_runs(home: Home, model_id: str) -> ModelRecord | None:
    """Make a model's record as `register` did, if a run that registered the model is still on record."""
    for run in reversed(Run.of_production(home)):
        results = {name: record.outcome for name, record in run.records().items() if record.has_result}
        kinds = (Prepared, Curated, Tokenized, Trained, Evaluated, Registered)
        if all(kind.stage in results for kind in kinds) and results[Trained.stage].content_id == model_id:
            prepared, trained = results[Prepared.stage].read(Prepared), results[Trained.stage]
            registered = results[Registered.stage].read(Registered)
            return ModelRecord(
                model_id=model_id,
                run_id=run.spec.run_id,
                lakemill_version=installed_version("lakemill"),
                recipe=Config.model_validate(run.spec.config).recipe(),
                fixed_inputs=trained.read(TrainingResult).fixed_inputs,
                parent_version=prepared.parent.version if prepared.parent else None,
                parent_model_id=prepared.parent.model_id if prepared.parent else None,
                curated=results[Curated.stage].read(Curated),
                tokenized=results[Tokenized.stage].read(Tokenized),
                trained=trained.read(Trained),
                evaluated=results[Evaluated.stage].read(Evaluated),
                config=run.spec.config,
                version=registered.version,
                artifacts_id=registered.mlflow_run_id,
            )
    return None


def _expected_files(home: Home) -> dict[Location, int]:
    """Map the records that the registry's versions should have to their numbers."""
    if not is_readable(Connection(home)):
        return {}
    files = ((record_file(home, version.model_id), version) for version in Registry(home).versions())
    return {file: version.number for file, version in files if file}


def _mend(file: Location, version: str, record: ModelRecord | None, repairs: Repairs) -> None:
    if record is None:
        repairs.note_lost(
            f"What {version} read. It still loads, and every erasure counts it as affected.", written_off=file.uri
        )
    repairs.set_aside(file)
    if record:
        write_model_record(repairs.home, record)
