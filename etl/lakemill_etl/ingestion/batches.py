"""Gathering rows into Arrow tables with the columns of `raw` and `rejects`."""

from typing import Any

import pyarrow as pa

from lakemill_etl.tables.schemas import SCHEMAS


class RowBuffer:
    """Collects rows as tuples of `columns`. `take` fills the table's other columns with constants, or with null."""

    def __init__(self, table: str, columns: tuple[str, ...]) -> None:
        self._schema, self._columns = SCHEMAS[table], columns
        self.rows: list[tuple[Any, ...]] = []

    def take(self, **constants: Any) -> pa.Table:
        rows, self.rows = self.rows, []
        values = dict(zip(self._columns, zip(*rows, strict=True), strict=False))
        return pa.table([_array(field, values, constants, len(rows)) for field in self._schema], schema=self._schema)


def _array(field: pa.Field, values: dict[str, Any], constants: dict[str, Any], count: int) -> pa.Array:
    if field.name not in values:
        return pa.repeat(pa.scalar(constants.get(field.name), field.type), count)
    if field.name == "text":  # readers hand over valid UTF-8
        return pa.array(values["text"], pa.large_binary()).view(field.type)
    return pa.array(values[field.name], field.type)
