"""Making a lost SQLite registry again from the model records, and a lost history of champions from the registry."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial

from lakemill.registry.database import is_readable, set_artifact_uri
from lakemill.registry.history import ChampionChange, History, history_file
from lakemill.registry.model_records import ModelRecord, whole_model_record, write_model_record
from lakemill.registry.registry import CHAMPION, ERASED_TAG, Registry
from lakemill.registry.training_run import Provenance, TrainingRun
from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill.storage.problems import Repairs
from lakemill.storage.records import read_hint

_NOTE = re.compile(r"(?P<when>\S+ \S+) UTC by (?P<who>.*?): (?P<why>.*)", re.DOTALL)


def is_unfinished(home: Home) -> bool:
    return _marker(home).exists()


def _marker(home: Home) -> Location:
    return home.pipeline / "restoring-registry"


@contextmanager
def restoring_versions(repairs: Repairs, records: list[ModelRecord]) -> Iterator[Registry]:
    """Register each version again under its old number. The block adds to them, before the champion is named."""
    home, registry = repairs.home, Registry(repairs.home)
    _marker(home).write_bytes(b"")
    database = registry.connection.database
    assert database
    if not is_readable(registry.connection, every_page=True):
        for suffix in ("", "-journal", "-wal", "-shm"):
            repairs.set_aside(home.locate(f"{database}{suffix}"))
    repairs.note_lost(
        "What only MLflow's database held: the gate's verdicts, aliases other than champion, your own tags and notes, "
        "and the runs of models that were never registered. Versions that you had deleted are back, and each run's "
        "params are those of today's config."
    )
    registry.connection.experiment_id()
    for record in sorted(records, key=lambda record: record.version or 0):
        if record.version is None:
            repairs.note_lost(f"Which version, if any, model {record.model_id} was. It is not registered again.")
        else:
            _register(registry, record)
    yield registry
    history = read_hint(history_file(home), History) or History()
    numbers = {version.number for version in registry.versions()}
    if history.events and history.events[-1].version in numbers:
        registry.set_alias(CHAMPION, history.events[-1].version)
    elif numbers:
        repairs.note_lost("Which version was champion. Choose one with `lakemill models promote`.")
    _marker(home).delete()


def inherit_erasures(registry: Registry) -> None:
    """Mark the versions that were trained onward from the final weights of a marked one.

    A branch is only ever made from an unmarked version, so the erasures' own records say whether it is affected.
    """
    marks: dict[int | None, list[str]] = {}
    for version in reversed(registry.versions()):
        record = whole_model_record(registry.home, version.model_id)
        inherited = marks.get(record.parent_version, []) if record and not record.trained.parent_step else []
        marks[version.number] = list(dict.fromkeys([*inherited, *version.erasures]))
        if marks[version.number] != version.erasures:
            registry.annotate(version.number, {ERASED_TAG: " ".join(marks[version.number][-100:])})


def _register(registry: Registry, record: ModelRecord) -> None:
    home, connection = registry.home, registry.connection
    provenance = Provenance(record.model_id, record.run_id, record.parent_version, record.curated, record.tokenized)
    tracked = TrainingRun(connection, provenance)
    if (metrics := home.locate(record.trained.metrics)).exists():
        tracked.log_metrics((row.pop("step"), row) for row in map(json.loads, metrics.read_bytes().splitlines()))
    tracked.log_metrics([(record.trained.steps, record.scores())])
    tracked.set_status("FINISHED")
    artifacts = f"{connection.artifact_root}/{registry.name}/{record.artifacts_id}/artifacts"
    set_artifact_uri(connection, tracked.id, artifacts)
    card = home.root / "mlflow" / "artifacts" / f"{registry.name}/{record.artifacts_id}/artifacts/model_card.md"
    description = card.read_bytes().decode(errors="replace") if card.exists() else ""
    # MLflow numbers the versions itself, and never uses a deleted one's number again.
    add = partial(registry.add, f"{artifacts}/model", tracked.id, record.tags(), description)
    while (added := add()).number < (record.version or 0):
        with connection.client() as client:
            client.delete_model_version(registry.name, str(added.number))
    write_model_record(home, record.model_copy(update={"version": added.number}))


def restore_history(repairs: Repairs) -> None:
    """Put the history together from each version's last promotion and rollback, which its tags tell to the minute."""
    registry, notes = Registry(repairs.home), []
    for version in registry.versions():
        for tag in ("promoted", "rolled_back"):
            if note := _NOTE.fullmatch(version.tags.get(tag, "")):
                when = datetime.fromisoformat(note["when"]).replace(tzinfo=UTC)
                notes.append((when, tag, version.number, note["who"], note["why"]))
    events: list[ChampionChange] = []
    line: list[int] = []
    for when, tag, number, who, why in sorted(notes):
        previous = number if tag == "rolled_back" else line[-1] if line else None
        line = [*line, number] if tag == "promoted" else [each for each in line if each != number]
        if line:
            action = "promote" if tag == "promoted" else "rollback"
            change = {"action": action, "version": line[-1], "previous": previous, "who": who, "when": when, "why": why}
            events.append(ChampionChange.model_validate(change))
    repairs.note_lost("From the history of champions: all but each version's last promotion and last rollback.")
    file = history_file(repairs.home)
    repairs.set_aside(file)
    file.write_bytes(History(events=events).model_dump_json(indent=1).encode())
