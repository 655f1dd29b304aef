"""Choosing small Parquet files to merge, and writing them as one."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import pyarrow as pa

from lakemill_etl.tables.parts import ROW_GROUP_BYTES, PartFile, PartWriter, gathered, read_part, with_newer
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import Tables

FILES_MERGED = 10
LARGE_ENOUGH = 5_000_000
_SMALLEST = 5000  # most of such a file is its footer, so smaller ones count as alike
_MOST_BYTES = 4 * LARGE_ENOUGH  # of one merged file: curation gives each to one task, and an edit rewrites it
_MOST_FILES = 1000


def groups_to_merge(parts: Iterable[PartFile]) -> Iterator[list[PartFile]]:
    """Group one partition's small files, only with others of like size, so that a row is rewritten a few times."""
    by_size: dict[int, list[PartFile]] = defaultdict(list)
    for part in parts:
        if part.size <= LARGE_ENOUGH:
            by_size[int(math.log10(LARGE_ENOUGH / max(part.size, _SMALLEST)))].append(part)
    for alike in (alike for alike in by_size.values() if len(alike) >= FILES_MERGED):
        step = min(_MOST_FILES, _MOST_BYTES // max(part.size for part in alike))
        groups = (alike[start : start + step] for start in range(0, len(alike), step))
        yield from (group for group in groups if len(group) > 1)


def merged(tables: Tables, table: str, group: list[PartFile]) -> list[PartFile]:
    """Write the rows of a group to a new file, which is yet to be committed."""
    pieces = (rows for part in group for rows in read_part(tables.home.locate(part.uri)))
    return write_like(tables, table, group[0], pieces)


def write_like(tables: Tables, table: str, like: PartFile, pieces: Iterable[pa.Table]) -> list[PartFile]:
    """Write rows to a new file in the partition of another."""
    with PartWriter(tables.data(table), SCHEMAS[table], like.partition) as writer:
        for rows in gathered((with_newer(rows, SCHEMAS[table].names) for rows in pieces), ROW_GROUP_BYTES):
            writer.write(rows)
    return writer.parts
