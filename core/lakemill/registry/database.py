"""What MLflow's client cannot do to its database: tell whether it is whole, and change where files are said to be."""

import json

from lakemill.registry.connection import Connection
from lakemill.storage.relocation import Relocation
from lakemill.storage.wholeness import open_database

_LOCATIONS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location"],
    "tags": ["value"],  # of checkpoints
    "datasets": ["dataset_source"],  # JSON
}


def is_readable(connection: Connection, *, every_page: bool = False) -> bool:
    """Whether the registry can be opened as it is. MLflow would fill an empty or absent file with a new registry."""
    file = connection.database
    if file is None:
        return True
    return file.exists() and file.stat().st_size > 0 and not connection.is_damaged(every_page=every_page)


def has_experiment(connection: Connection) -> bool:
    assert connection.database
    with open_database(connection.database) as database:
        found = database.execute("SELECT 1 FROM experiments WHERE name = ?", [connection.home.config.name])
        return found.fetchone() is not None


def relocate_registry(connection: Connection, relocation: Relocation) -> None:
    """Point an SQLite registry to the home's new place. A server keeps its files in a store of its own."""
    if connection.database is None or not is_readable(connection):
        return

    def moved(value: str | None) -> str | None:
        if value and value.startswith('{"uri":'):
            return json.dumps(relocation.value(json.loads(value)))
        return value and relocation.quoted_uri(value)

    with open_database(connection.database) as database, database:
        database.create_function("moved", 1, moved)
        database.create_function("reworded", 1, relocation.prose)
        database.execute("UPDATE model_versions SET description = reworded(description) WHERE description NOT NULL")
        for table, columns in _LOCATIONS.items():
            for column in columns:
                database.execute(f"UPDATE {table} SET {column} = moved({column}) WHERE {column} != moved({column})")
    for run in (connection.home.root / "mlflow" / "artifacts" / connection.home.config.name).children():
        if (card := run / "artifacts" / "model_card.md").exists():
            card.write_bytes(relocation.prose(card.read_bytes().decode(errors="replace")).encode())


def set_artifact_uri(connection: Connection, mlflow_run_id: str, uri: str) -> None:
    """Give a new run the files of one that was lost."""
    assert connection.database
    with open_database(connection.database) as database, database:
        database.execute("UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", [uri, mlflow_run_id])
