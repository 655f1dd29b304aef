"""Reading a pipeline's tables with DuckDB, as docs/storage.md tells users to. No code of lakemill's takes part."""

import sqlite3
from contextlib import closing
from importlib.resources import files

import duckdb


def connection():
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ("avro", "iceberg"):
        extension = files(f"duckdb_extension_{name}") / f"extensions/v{duckdb.__version__}/{name}.duckdb_extension"
        database.load_extension(str(extension))
    return database


def metadata_file(home, table):
    query = "SELECT metadata_location FROM iceberg_tables WHERE table_namespace = ? AND table_name = ?"
    with closing(sqlite3.connect(home / "catalog.db")) as catalog:
        return catalog.execute(query, table.split(".")).fetchone()[0]


def iceberg_rows(home, table):
    """The rows of NAMESPACE.TABLE, by source and origin."""
    query = "SELECT * FROM iceberg_scan(?) ORDER BY source, origin"
    return connection().execute(query, [metadata_file(home, table)]).to_arrow_table().to_pylist()
