"""Choosing the rows to erase by a condition on their metadata."""

import pyarrow as pa

from lakemill.errors import UsageError
from lakemill_etl.lineage.search import NAMING, search
from lakemill_etl.readers.comparing import Unclear
from lakemill_etl.readers.conditions import condition
from lakemill_etl.readers.fields import ABSENT, listed, lookup, wanted_among
from lakemill_etl.readers.metadata import decoded
from lakemill_etl.tables.store import Tables

# Not null: `license IS NULL` must not choose the rows of a source, or of an earlier reading, that keeps no licence.
_NOT_KEPT = Unclear("")


def ids_where(tables: Tables, files: list[str], sql: str) -> set[str]:
    """Find the documents with a row that meets the condition, which also sees the columns that name the row."""
    wanted, had, names = condition(sql), set[str](), dict.fromkeys(NAMING)

    def holds(row: dict[str, str | None]) -> bool:
        columns = row | decoded(row.pop("metadata"))
        names.update(dict.fromkeys(columns))
        values = {field: lookup(columns, field) for field in wanted.columns}
        had.update(field for field, value in values.items() if value is not ABSENT)
        for field in (field for field, value in values.items() if value is ABSENT):
            values[field] = None if wanted_among([field], list(columns)) else _NOT_KEPT
        verdict = wanted.holds(values)
        if isinstance(verdict, Unclear) and verdict != _NOT_KEPT:
            raise UsageError(
                f"--where cannot work out {verdict.test} for {row['origin']}, whose value is of another kind. "
                "Test for such values first, or use TRY_CAST."
            )
        return verdict is True

    def test(rows: pa.Table) -> pa.Array:
        return pa.array(map(holds, rows.to_pylist()), pa.bool_())

    found = search(tables, files, [*NAMING, "metadata"], test, omit=["metadata"])
    if unknown := [field for field in wanted.columns if field not in had]:
        raise UsageError(
            f'No stored row has a column "{unknown[0]}" (found: {listed(list(names))}). Correct --where, or add the '
            "column to the source's metadata and run `lakemill run --until ingest_lake` first."
        )
    return {row["doc_id"] for row in found}
