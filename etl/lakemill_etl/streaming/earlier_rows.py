"""Finding the row that an update replaces, among the rows of `raw` and those not yet committed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakemill_etl.streaming.debezium import StoredRow
from lakemill_etl.tables.parts import PartFile, read_part
from lakemill_etl.tables.store import Tables

_COLUMNS = ["update_key", "input", "position", "timestamp", "text", "metadata", "field_sizes"]


class _Version(NamedTuple):
    input: str
    position: int
    milliseconds: int
    row: StoredRow


def rows_with_keys(tables: Tables, parts: Iterable[PartFile], keys: Collection[str]) -> Iterator[pa.Table]:
    """Yield the rows of these files that have one of the keys. Text is read only from the files that have any."""
    wanted = pa.array(list(keys), pa.string())
    for file in (tables.home.locate(part.uri) for part in parts):
        if any(pc.any(pc.is_in(rows["update_key"], wanted)).as_py() for rows in read_part(file, ["update_key"])):
            yield from (rows.filter(pc.is_in(rows["update_key"], wanted)) for rows in read_part(file, _COLUMNS))


class KeyHistory:
    """The messages of some keys."""

    def __init__(self, keys: Collection[str]) -> None:
        self._keys = pa.array(list(keys), pa.string())
        self._versions: dict[str, list[_Version]] = defaultdict(list)

    def extend(self, rows: pa.Table) -> None:
        rows = rows.select(_COLUMNS).filter(pc.is_in(rows["update_key"], self._keys))
        times = rows["timestamp"].cast(pa.timestamp("ms", "UTC"), safe=False).cast(pa.int64()).fill_null(0)
        for row, time in zip(rows.drop_columns("timestamp").to_pylist(), times.to_pylist(), strict=True):
            stored = StoredRow(row["text"].encode(), row["metadata"], row["field_sizes"])
            self.add(row["update_key"], row["input"], row["position"], time, stored)

    def add(self, key: str, name: str, position: int, milliseconds: int, row: StoredRow) -> None:
        self._versions[key].append(_Version(name, position, milliseconds, row))

    def before(self, key: str, name: str, position: int, milliseconds: int) -> StoredRow | None:
        """Return a key's row as it was before a message: by offset in its partition, and else by time in the others."""
        versions = self._versions[key][::-1]  # so that of two readings of one message, the newer counts
        own = [each for each in versions if each.input == name and each.position < position]
        others = [each for each in versions if each.input != name and each.milliseconds <= milliseconds]
        last = max(own, key=lambda each: each.position, default=None) or max(
            others, key=lambda each: (each.milliseconds, each.position), default=None
        )
        return last.row if last and last.row.utf8 else None
