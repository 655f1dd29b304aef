"""Where the split's history is kept. A property of `curated` points to it, so the two commit together."""

import uuid

from pyiceberg.table import Table

from lakemill.storage.artifacts import Record
from lakemill.storage.records import read_record
from lakemill_etl.tables.parts import PartFile
from lakemill_etl.tables.store import Tables

PROPERTY = "lakemill.splits"


class SplitHistory(Record):
    parts: list[PartFile] = []  # with the columns of assignment.HISTORY
    releases: int = 0  # how many curations have moved held-out documents into the train split


def read_history(tables: Tables, curated: Table) -> SplitHistory:
    uri = curated.properties.get(PROPERTY)
    return read_record(tables.home.locate(uri), SplitHistory) if uri else SplitHistory()


def write_history(tables: Tables, history: SplitHistory) -> dict[str, str]:
    """Store the history, and return the property that makes it current."""
    file = tables.folder("curated") / "splits" / f"{uuid.uuid4().hex}.json"
    file.write_bytes(history.model_dump_json().encode())
    return {PROPERTY: file.uri}
