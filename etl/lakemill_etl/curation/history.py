"""Where the split's history is kept. A property of `curated` points to it, so the two commit together."""

import uuid

from pyiceberg.table import Table

from lakemill.artifacts import Record
from lakemill_etl.tables.parts import Part
from lakemill_etl.tables.store import Tables

PROPERTY = "lakemill.splits"


class History(Record):
    parts: list[Part] = []  # with the columns of split.HISTORY
    releases: int = 0  # how many curations have moved held-out documents into the train split


def read_history(tables: Tables, curated: Table) -> History:
    uri = curated.properties.get(PROPERTY)
    return History.model_validate_json(tables.home.locate(uri).read_bytes()) if uri else History()


def write_history(tables: Tables, history: History) -> dict[str, str]:
    """Store it, and return the property that makes it current."""
    file = tables.folder("curated") / "splits" / f"{uuid.uuid4().hex}.json"
    file.write_bytes(history.model_dump_json().encode())
    return {PROPERTY: file.uri}
