"""The work that executors do for lake ingestion: reading files, and rewriting table files without some inputs."""

import hashlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.lineage.erasures import Blocklist
from lakemill.storage import Location
from lakemill_etl.ingestion.batches import RowBuffer
from lakemill_etl.ingestion.outcome import Tally, erased
from lakemill_etl.readers.remarks import Remarks
from lakemill_etl.readers.rows import (
    WHOLE_FILE,
    BadFile,
    NotMatching,
    ParsedDocument,
    ParsedRow,
    Reject,
    key_of,
    origin,
)
from lakemill_etl.tables.parts import ROW_GROUP_BYTES, PartFile, PartWriter, read_part
from lakemill_etl.tables.schemas import SCHEMAS

_PART_BYTES = 16 * ROW_GROUP_BYTES  # curation gives each file to one task
_ROW_OVERHEAD = 200

PartAndInputs = tuple[PartFile, list[str]]  # a table file, and the inputs that have rows in it


@dataclass(frozen=True)
class FilePiece:
    """A file, or a byte range of a large one, that one task reads from start to end."""

    name: str
    size: int
    rows: Callable[[], Generator[ParsedRow, None, Remarks | None]]  # yields and returns what `read_file` does


@dataclass(frozen=True)
class ReadTask:
    source: str
    generation: int
    pieces: list[FilePiece]
    raw: Location
    rejects: Location
    blocklist: Blocklist


@dataclass
class PieceResult:
    name: str
    tally: Tally = field(default_factory=Tally)
    digest: str = ""
    metadata_digest: str = ""  # empty if its documents have no metadata
    text_bytes: int = 0
    has_field: bool = False
    failure: Reject | None = None  # the file is rejected whole, and the rows written so far are void
    vanished: bool = False
    remarks: Remarks | None = None  # None if there is nothing to say


@dataclass(frozen=True)
class ReadResult:
    pieces: list[PieceResult]
    raw: list[PartAndInputs]
    rejects: list[PartAndInputs]


class _Sink:
    """Writes rows to table files of bounded size, and notes which inputs have rows in each."""

    def __init__(self, table: str, columns: tuple[str, ...], folder: Location, **constants: object) -> None:
        self._table, self._folder, self._constants = table, folder, constants
        self._buffer, self._buffered, self._written = RowBuffer(table, columns), 0, 0
        self._stack = ExitStack()
        self._writer: PartWriter | None = None
        self._names: set[str] = set()
        self.holdings: list[PartAndInputs] = []

    def add(self, name: str, row: tuple[object, ...], size: int) -> None:
        self._buffer.rows.append(row)
        self._names.add(name)
        self._buffered += size + _ROW_OVERHEAD
        if self._buffered >= ROW_GROUP_BYTES:
            self._flush()
            if self._written >= _PART_BYTES:
                self.close()

    def close(self) -> None:
        self._flush()
        self._stack.close()
        self.holdings += [(part, sorted(self._names)) for part in (self._writer.parts if self._writer else [])]
        self._writer, self._names, self._written = None, set(), 0

    def _flush(self) -> None:
        if self._writer is None:
            partition = (str(self._constants["source"]),)
            self._writer = self._stack.enter_context(PartWriter(self._folder, SCHEMAS[self._table], partition))
        self._writer.write(self._buffer.take(**self._constants))
        self._written, self._buffered = self._written + self._buffered, 0


def read_pieces(task: ReadTask) -> ReadResult:
    columns = ("doc_id", "key", "origin", "text", "input", "position", "metadata")
    raw = _Sink("raw", columns, task.raw, source=task.source, generation=task.generation, tombstone=False)
    rejects = _Sink("rejects", ("origin", "reason", "detail", "input", "position"), task.rejects, source=task.source)
    results = [_read_piece(piece, task.blocklist, raw, rejects) for piece in task.pieces]
    raw.close()
    rejects.close()
    return ReadResult(results, raw.holdings, rejects.holdings)


def _read_piece(piece: FilePiece, blocklist: Blocklist, raw: _Sink, rejects: _Sink) -> PieceResult:
    name, result, content = piece.name, PieceResult(piece.name), hashlib.sha256()
    has_erasures, described = bool(blocklist), None

    def rows() -> Iterator[ParsedRow]:
        remarks = yield from piece.rows()
        result.remarks = remarks if remarks is not None and (remarks.skipped or remarks.guesses) else None

    try:
        for row in rows():
            if not isinstance(row, Reject):
                result.tally.note_columns(row.lacking)
            if isinstance(row, NotMatching):
                result.tally.not_matching += 1
                continue
            place = origin(name, row.position, row.member)
            if has_erasures and isinstance(row, ParsedDocument) and blocklist.blocks(row.doc_id, key_of(row, name)):
                row = erased(row.position)
            if isinstance(row, ParsedDocument):
                key = key_of(row, name)
                raw.add(
                    name,
                    (row.doc_id, key, place, row.utf8, name, row.position, row.metadata),
                    len(row.utf8) + len(row.metadata or ""),
                )
                content.update(f"{row.member or ''}{row.position} {row.doc_id} {key!r}\n".encode())
                if row.metadata:
                    described = described or hashlib.sha256()
                    described.update(row.metadata.encode())
                result.tally.accepted += 1
                result.text_bytes += len(row.utf8)
                result.has_field |= row.position != WHOLE_FILE
            else:
                rejects.add(name, (place, row.reason, row.detail, name, row.position), len(row.detail))
                result.tally.reject(place, row.reason, row.detail)
    except BadFile as bad:
        result.failure = bad.row
    except FileNotFoundError:
        result.vanished = True
    result.digest, result.metadata_digest = content.hexdigest()[:32], described.hexdigest()[:32] if described else ""
    return result


@dataclass(frozen=True)
class PurgeTask:
    table: str
    part: PartFile
    file: Location
    folder: Location
    inputs: list[str]  # the inputs whose rows are removed
    generations: dict[str, int] = field(default_factory=dict)  # inputs whose rows get back an earlier generation


def purge(task: PurgeTask) -> list[PartFile]:
    """Write a copy of a table file without some inputs' rows."""
    unwanted = pa.array(task.inputs, pa.string())
    with PartWriter(task.folder, SCHEMAS[task.table], task.part.partition) as writer:
        for rows in read_part(task.file):
            if task.generations:
                places = pc.index_in(rows["input"], pa.array(list(task.generations), pa.string()))
                earlier = pa.array(list(task.generations.values()), pa.int64()).take(places)
                column = rows.schema.get_field_index("generation")
                rows = rows.set_column(column, "generation", pc.coalesce(earlier, rows["generation"]))
            writer.write(rows.filter(pc.invert(pc.is_in(rows["input"], unwanted))))
    return writer.parts
