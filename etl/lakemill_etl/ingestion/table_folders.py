"""Recognising the folders in which a log says which files count: Delta, Hudi, Iceberg and Spark's streaming sink.

Such a folder also holds files of deleted, superseded or uncommitted rows, so it must not be read as plain files.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from urllib.parse import unquote

from lakemill.errors import LakemillError, UsageError
from lakemill.storage import Location


class TableFormat(StrEnum):
    """In order of preference, since a Delta table can keep the others' logs beside its own."""

    delta = "_delta_log"
    hudi = ".hoodie"
    iceberg = "metadata"
    sink = "_spark_metadata"


_LOG_FILE = re.compile(
    r"/(?:(?P<delta>_delta_log)/\d{20}\.[^/]+"
    r"|(?P<hudi>\.hoodie)/[^/]+"
    r"|(?P<iceberg>metadata)/(v\d+|\d{5,}-[^/]+)(\.gz)?\.metadata\.json(\.gz)?"
    r"|(?P<sink>_spark_metadata)/\d+(\.compact)?)$"
)


def table_folders(uris: Iterable[str]) -> dict[str, TableFormat]:
    """Find the tables whose logs are among these files, by the URI of each one's folder."""
    found: dict[str, TableFormat] = {}
    for match in filter(None, map(_LOG_FILE.search, uris)):
        folder, kind = match.string[: match.start()], next(each for each in TableFormat if match[each.name])
        found[folder] = min(kind, found.get(folder, kind), key=list(TableFormat).index)
    return found


def tables_above(place: Location) -> dict[str, TableFormat]:
    """Find the nearest table that a file or folder is part of. A folder such as `_change_data` is part of none."""
    for folder in folders_above(place.uri):
        if place.uri[len(folder) :].startswith(("/_", "/.")):
            break
        if kind := table_at(place.at(folder)):
            return {folder: kind}
    return {}


def table_at(folder: Location) -> TableFormat | None:
    with suppress(OSError, LakemillError):  # the right to read may end at the source's own folder
        return table_folders(file.uri for kind in TableFormat for file in (folder / kind).children()).get(folder.uri)
    return None


def folders_above(uri: str) -> Iterator[str]:
    """Yield the folders that hold a file, the nearest first."""
    while (uri := uri.rpartition("/")[0]) not in ("", "s3:/"):
        yield uri


def committed_files(sink: Location) -> set[str]:
    """Name the files that a Spark stream has committed to its sink, without their folders, since it may have moved."""
    batches = (file for file in (sink / TableFormat.sink).children() if _LOG_FILE.search(file.uri))
    entries: dict[str, str] = {}
    for batch in sorted(batches, key=lambda file: -int(file.name.partition(".")[0])):
        try:
            version, *lines = batch.read_bytes().decode().splitlines()
            if version != "v1":
                raise ValueError(f"its version is {version[:20]!r}")
            for entry in map(json.loads, lines):
                entries.setdefault(entry["path"], entry.get("action", "add"))
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{sink} is the sink of a Spark stream, and its log {batch} cannot be read ({error}). "
                "Restore that file, or name the folder under the source's exclude."
            ) from None
        if batch.name.endswith(".compact"):  # it repeats all the earlier batches
            break
    return {unquote(path.rpartition("/")[2]) for path, action in entries.items() if action == "add"}


def refusal(folder: str, kind: TableFormat, key: str) -> UsageError:
    """Word the error for a Hudi or Iceberg folder in the source whose config key is `key`."""
    name, remedy = {
        TableFormat.hudi: ("Hudi", "Export it to Delta or plain Parquet"),
        TableFormat.iceberg: ("Iceberg", "Read it through its catalog, as a source with `iceberg` in place of `path`"),
    }[kind]
    return UsageError(
        f"{folder} is an Apache {name} table. Its files hold deleted and superseded rows too, so they are not read as "
        f"a folder. {remedy}, and take it out of {key}.path or name it under {key}.exclude."
    )
