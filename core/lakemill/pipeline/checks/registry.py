"""The registry against the model records: its database, each version's files, and the champions' history."""

from collections.abc import Iterator

from lakemill import secrets
from lakemill.lineage.erasures import read_erasures
from lakemill.lineage.model_texts import tag_versions
from lakemill.pipeline.checks.model_records import from_runs
from lakemill.registry import restoring
from lakemill.registry.connection import Connection
from lakemill.registry.database import has_experiment, is_readable
from lakemill.registry.history import History, history_file
from lakemill.registry.model_records import all_model_records, whole_model_record
from lakemill.registry.registry import Registry
from lakemill.registry.version_files import model_problems
from lakemill.storage.problems import Depth, Problem, Repairs, Survey
from lakemill.storage.records import read_hint


def problems(survey: Survey) -> Iterator[Problem]:
    home = survey.home
    if problem := _database_problem(survey):
        yield problem
        return
    registry = Registry(home)
    versions = registry.versions() if survey.depth > Depth.QUICK else []
    file = history_file(home)
    expected = file.exists() or any("promoted" in version.tags for version in versions)
    if expected and read_hint(file, History) is None:
        what = f"{file}, the history of champions, is {'damaged' if file.exists() else 'missing'}."
        yield Problem(what, "makes it again from the versions' tags", restoring.restore_history)
    for version in versions:
        yield from model_problems(survey, version, whole_model_record(home, version.model_id))


def _database_problem(survey: Survey) -> Problem | None:
    home, connection = survey.home, Connection(survey.home)
    if connection.database is None:
        return _server_problem(connection) if survey.depth > Depth.QUICK else None
    has_models = any(all_model_records(home))
    if connection.has_no_database or not connection.database.exists():
        state = "is missing" if has_models else None
    elif not is_readable(connection, every_page=survey.depth > Depth.QUICK):
        state = "is damaged"
    elif restoring.is_unfinished(home):
        state = "is only partly restored"
    else:
        state = "has lost this pipeline's models" if has_models and not has_experiment(connection) else None
    if state is None:
        return None
    outlook = "registers the versions again from their records. A backup of the file would keep more"
    return Problem(f"{connection.database}, the registry, {state}.", outlook, _restore, stops_runs=True)


def _server_problem(connection: Connection) -> Problem | None:
    """Notice a server that was wiped, or swapped for another: `gc` would find no version whose files it must keep."""
    home = connection.home
    if not any(all_model_records(home)):
        return None
    with connection.client() as client:
        if client.get_experiment_by_name(home.config.name):
            return None
    what = f"MLflow at {secrets.scrub(connection.uri)} knows none of the models in {home.pipeline / 'models'}."
    outlook = "gives those models up. To keep them, restore the server or correct mlflow.tracking_uri instead"
    return Problem(what, outlook, _give_models_up)


def _give_models_up(repairs: Repairs) -> None:
    repairs.note_lost("Every version that was registered on the earlier MLflow server.")
    repairs.set_aside(repairs.home.pipeline / "models")
    repairs.set_aside(history_file(repairs.home))


def _restore(repairs: Repairs) -> None:
    home = repairs.home
    # A record that an earlier release wrote does not say which version it became, but its run does.
    records = all_model_records(home)
    for index, record in enumerate(records):
        if record.version is None and (again := from_runs(home, record.model_id)):
            records[index] = record.model_copy(update={"version": again.version, "artifacts_id": again.artifacts_id})
    with restoring.restoring_versions(repairs, records) as registry:
        for erasure in read_erasures(home):
            tag_versions(registry, erasure)
        restoring.inherit_erasures(registry)
