"""Dividing files into pieces, and pieces into tasks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from lakemill.config.sources import Spark
from lakemill.storage import Location
from lakemill_etl.ingestion.tasks import FilePiece
from lakemill_etl.readers import delta_rows, read_file
from lakemill_etl.readers.compression import BUFFER_BYTES
from lakemill_etl.readers.delta_rows import DeltaFile
from lakemill_etl.readers.encoding import as_utf8, peek
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.json_rows import is_json_lines
from lakemill_etl.readers.lines import ends_lines_with_cr
from lakemill_etl.readers.rows import BadFile, ByteRange, ReadOptions
from lakemill_etl.spark.jobs import run_each

PIECE_BYTES = 32 << 20
_SMALLEST_TASK = 2 << 20
_COST_OF_A_FILE = 10_000  # opening one takes about as long as reading this many bytes
_TASKS_WANTED = 16


@dataclass(frozen=True)
class LakeFile:
    name: str
    location: Location
    size: int
    options: ReadOptions


def cut(spark: Spark, files: list[LakeFile]) -> list[FilePiece]:
    """Make one piece of each file, or several of a large uncompressed JSON Lines or Parquet file."""
    large = [file for file in files if file.size > PIECE_BYTES and _kind(file) in ("json", "jsonl", "parquet")]
    ranges = [(file, start, PIECE_BYTES) for file in large for start in range(0, file.size, PIECE_BYTES)]
    counts: dict[str, list[int | None]] = {}
    for (file, _, _), count in zip(ranges, run_each(spark, "Measuring large files", _count_lines, ranges), strict=True):
        counts.setdefault(file.name, []).append(count)
    return [piece for file in files for piece in _pieces(file, counts.get(file.name, [None]))]


def cut_table_file(name: str, file: DeltaFile, options: ReadOptions) -> Iterator[FilePiece]:
    for start in range(0, max(file.size, 1), PIECE_BYTES):
        byte_range = ByteRange(start, start + PIECE_BYTES) if file.size > PIECE_BYTES else None
        yield FilePiece(name, min(PIECE_BYTES, file.size - start), partial(delta_rows.read, file, options, byte_range))


def pack(pieces: list[FilePiece]) -> Iterator[list[FilePiece]]:
    """Group pieces into tasks of about equal work."""
    total = sum(piece.size + _COST_OF_A_FILE for piece in pieces)
    target = min(max(total // _TASKS_WANTED, _SMALLEST_TASK), PIECE_BYTES)
    task: list[FilePiece] = []
    size = 0
    for piece in pieces:
        task.append(piece)
        size += piece.size + _COST_OF_A_FILE
        if size >= target:
            yield task
            task, size = [], 0
    if task:
        yield task


def _kind(file: LakeFile) -> str | None:
    return format_of(file.location.name, file.options.format)


def _pieces(file: LakeFile, counts: list[int | None]) -> Iterator[FilePiece]:
    if None in counts:
        yield FilePiece(file.name, file.size, partial(read_file, file.location, file.options))
        return
    lines = 0
    for start, count in zip(range(0, file.size, PIECE_BYTES), counts, strict=True):
        byte_range = ByteRange(start, start + PIECE_BYTES, lines)
        yield FilePiece(
            file.name, min(PIECE_BYTES, file.size - start), partial(read_file, file.location, file.options, byte_range)
        )
        lines += count or 0


def _count_lines(byte_range: tuple[LakeFile, int, int]) -> int | None:
    """Count the lines that begin in a byte range, so that later ranges can number theirs. None: do not split."""
    file, start, size = byte_range
    try:
        with as_utf8(file.location, file.options) as stream:
            head = peek(stream)
            if not stream.seekable():
                return None
            if _kind(file) == "parquet":
                return 0
            if ends_lines_with_cr(head) or not is_json_lines(head):
                return None
            stream.seek(max(start - 1, 0))
            count, left = (0, size) if start else (1, size - 1)
            while left and (block := stream.read(min(left, BUFFER_BYTES))):
                count, left = count + block.count(b"\n"), left - len(block)
            return count
    except (BadFile, FileNotFoundError):
        return None
