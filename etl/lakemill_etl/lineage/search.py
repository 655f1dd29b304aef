"""Looking rows up in the tables' files. Each is read by column, in a few threads, with no Spark."""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lakemill_etl.tables.parts import read_part
from lakemill_etl.tables.store import Tables

NAMING = ["doc_id", "key", "origin", "source"]

Row = dict[str, Any]
Test = Callable[[pa.Table], pa.ChunkedArray | pa.Array]  # a mask over the rows; null counts as false


def among(column: str, values: Collection[str]) -> Test:
    wanted = pa.array(list(values), pa.string())
    return lambda rows: pc.is_in(rows[column], wanted)


def either(*tests: Test) -> Test:
    def test(rows: pa.Table) -> pa.ChunkedArray:
        mask = tests[0](rows)
        for other in tests[1:]:
            mask = pc.or_kleene(mask, other(rows))
        return mask

    return test


def current_files(tables: Tables, name: str) -> list[str]:
    table = tables.find(name)
    return [part.uri for part in tables.parts(table)] if table else []


def all_files(tables: Tables, name: str) -> list[str]:
    """Of every snapshot."""
    table = tables.find(name)
    snapshots = table.snapshots() if table else []
    return sorted({part.uri for each in snapshots if table for part in tables.parts(table, each.snapshot_id)})


def stored_files(tables: Tables, name: str) -> list[str]:
    """Those of every snapshot, and the whole ones that a failed attempt left behind."""

    def is_whole(uri: str, size: int) -> bool:
        with tables.home.locate(uri).open() as file:
            file.seek(max(size - 4, 0))
            return size > 8 and file.read(4) == b"PAR1"

    listed = set(all_files(tables, name))
    strays = (info for info in tables.data(name).walk() if info.uri not in listed and info.uri.endswith(".parquet"))
    return sorted(listed | {info.uri for info in strays if is_whole(info.uri, info.size)})


def search_each(
    tables: Tables, files: Iterable[str], columns: list[str], test: Test, *, omit: Collection[str] = ()
) -> dict[str, list[Row]]:
    """The rows that pass, for each file that has any. `omit` names columns that only the test needs."""

    def scan(uri: str) -> list[Row]:
        groups = read_part(tables.home.locate(uri), columns)
        return [row for rows in groups for row in rows.filter(test(rows)).drop_columns(list(omit)).to_pylist()]

    files = list(files)
    with ThreadPoolExecutor(min(pa.cpu_count(), 8)) as pool:
        return {uri: rows for uri, rows in zip(files, pool.map(scan, files), strict=True) if rows}


def search(
    tables: Tables, files: Iterable[str], columns: list[str], test: Test, *, omit: Collection[str] = ()
) -> list[Row]:
    return [row for rows in search_each(tables, files, columns, test, omit=omit).values() for row in rows]
