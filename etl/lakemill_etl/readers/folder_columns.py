"""Hive's partition folders, such as `year=2024/`, as columns of the files below them."""

from dataclasses import replace
from urllib.parse import unquote

from lakemill_etl.readers.rows import ReadOptions, display

_NULLS = ("", "__HIVE_DEFAULT_PARTITION__")


def with_folder_columns(options: ReadOptions, uri: str) -> ReadOptions:
    """Return the options for the file at `uri`. Of two folders with one column's name, the inner one counts."""
    pairs = (folder.split("=", 1) for folder in display(uri).split("/")[:-1] if "=" in folder[1:])
    columns = {unquote(name): None if value in _NULLS else unquote(value) for name, value in pairs}
    return replace(options, folder_columns=tuple(columns.items())) if columns else options
