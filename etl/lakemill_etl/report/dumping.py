"""`data dump`: a table's rows, as users are shown them."""

from collections.abc import Iterator
from typing import Any

from lakemill.chat.transcript import messages_in
from lakemill.errors import UsageError
from lakemill.storage.home import Home
from lakemill_etl.readers.metadata import decoded
from lakemill_etl.tables.parts import read_part
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import existing_table

_INTERNAL = ("field_sizes",)


def dump(home: Home, name: str) -> Iterator[dict[str, Any]]:
    found = existing_table(home, "raw")
    if found is None:
        raise UsageError(f'Pipeline "{home.config.name}" has no tables in {home.root} yet. Start with: lakemill run')
    tables, columns = found[0], [column for column in SCHEMAS[name].names if column not in _INTERNAL]
    table = tables.find(name)
    for part in tables.parts(table) if table else []:
        for rows in read_part(home.locate(part.uri), columns):
            yield from map(_shown, rows.to_pylist())


def _shown(row: dict[str, Any]) -> dict[str, Any]:
    if "metadata" in row:
        row["metadata"] = decoded(row["metadata"])
    if messages := messages_in(row.get("text") or ""):
        row["messages"] = [message._asdict() for message in messages]
    return row
