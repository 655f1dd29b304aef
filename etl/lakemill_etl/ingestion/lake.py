"""Bringing `raw` and `rejects` up to date with one source's files."""

import logging
from dataclasses import dataclass, field

from lakemill.config.sources import Source
from lakemill.errors import LakemillError
from lakemill.lineage.erasures import Blocklist
from lakemill.storage.hashing import digest
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.batches import RowBuffer
from lakemill_etl.ingestion.iceberg_source import table_pieces
from lakemill_etl.ingestion.ledger import InputProgress, Ledger
from lakemill_etl.ingestion.listing import Listing, decoded, is_excluded
from lakemill_etl.ingestion.outcome import Tally, check_field, check_share
from lakemill_etl.ingestion.pieces import LakeFile, cut, pack
from lakemill_etl.ingestion.tasks import FilePiece, PartAndInputs, PieceResult, PurgeTask, ReadTask, purge, read_pieces
from lakemill_etl.readers.encoding import GUESSED
from lakemill_etl.readers.rows import WHOLE_FILE, ReadOptions, Reject, display
from lakemill_etl.spark.jobs import run_each
from lakemill_etl.tables.parts import PartFile, write_part
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import Tables, retrying

log = logging.getLogger(__name__)


def place_of(source: Source) -> str:
    return source.iceberg.table if source.iceberg else source.path or ""


@dataclass
class _Rows:
    """What an update changes in one table: the files that it wrote, and the inputs whose rows must go."""

    written: list[PartAndInputs] = field(default_factory=list)
    void: set[str] = field(default_factory=set)  # inputs whose rows in `written` do not count
    outdated: set[str] = field(default_factory=set)  # inputs whose earlier rows go


class LakeUpdate:
    """Ingests one source's changed files. Call `read`, `check` and `commit`; only the last changes a table."""

    def __init__(self, tables: Tables, source: Source, listing: Listing) -> None:
        self._tables, self._home, self.source, self._listing = tables, tables.home, source, listing
        self._options = ReadOptions.of(source, self._home.config.ingest)
        self._settings = self._options.content_id[:12]
        raw = tables.load("raw")
        self._started_from = ledgers.pointer(raw, source.name)
        stored = ledgers.read_ledger(tables, raw, source.name)
        self._before = stored if stored.kind == "files" else Ledger()
        self._moved = self._before.place != place_of(source)
        self._inputs = dict(self._before.inputs)
        self._raw, self._rejects = _Rows(), _Rows()
        self._failures: dict[str, Reject] = {}
        self._sent = False  # a commit has been tried, and the table may list the written files
        self.tally = Tally()
        self.files_read = self.files_removed = 0

    def read(self) -> None:
        versions, pieces = self._changes()
        self._forget_vanished(set(versions))
        if not pieces:
            return
        generation, name = ledgers.current_generation(self._tables), self.source.name
        folders = self._tables.data("raw"), self._tables.data("rejects")
        blocklist = Blocklist.read(self._home, name)
        tasks = [ReadTask(name, generation, group, *folders, blocklist) for group in pack(pieces)]
        by_file: dict[str, list[PieceResult]] = {}
        for result in run_each(self._home.config.spark, f"Reading {name}", read_pieces, tasks):
            self._raw.written += result.raw
            self._rejects.written += result.rejects
            for piece in result.pieces:
                by_file.setdefault(piece.name, []).append(piece)
        failures = {file: self._account(file, results, versions[file], generation) for file, results in by_file.items()}
        self._failures = {file: failure for file, failure in failures.items() if failure}
        if guessed := [file for file, results in by_file.items() if any(each.guessed_encoding for each in results)]:
            files = guessed[0] + f" and {len(guessed) - 1:,} more" * (len(guessed) > 1)
            log.warning(GUESSED, files, f'the encoding of source "{name}"')

    def check(self) -> None:
        config, inputs = self._home.config, self._inputs.values()
        fresh = (item for item in inputs if item.version.endswith(self._settings))
        check_field(config, self.source, self.tally, ever_found=any(item.has_field for item in fresh))
        check_share(config, self.source, self.tally, has_documents=any(item.accepted for item in inputs))

    def abandon(self) -> None:
        """Delete the files that were written, unless they may have been committed."""
        for part, _ in () if self._sent else self._raw.written + self._rejects.written:
            self._tables.discard(part)

    def commit(self) -> None:
        if self._inputs == self._before.inputs and not (self._moved or self.files_read):
            return
        tables, name = self._tables, self.source.name
        held = [part for part in tables.parts(tables.load("raw")) if part.partition[0] == name]
        raw = self._settle("raw", held, self._raw)
        rejects = self._settle("rejects", self._before.rejects, self._rejects) + self._write_failures()
        ledger = Ledger(
            place=place_of(self.source),
            inputs=self._inputs,
            holds={part.uri: names for part, names in raw + rejects},
            rejects=[part for part, _ in rejects],
        )
        before, after = set(held), {part for part, _ in raw}

        def attempt() -> None:
            table = tables.load("raw")
            if ledgers.pointer(table, name) != self._started_from:
                raise LakemillError(f'Another run ingested source "{name}" meanwhile. Run this one again.')
            self._sent = True
            ledgers.commit_source(tables, table, name, ledger, after - before, before - after, "lake")

        with ledgers.writers_lease(tables):
            retrying(attempt)

    def _changes(self) -> tuple[dict[str, str], list[FilePiece]]:
        """Return every input's present version, and the pieces to read of the inputs that are new or changed."""

        def is_new(name: str) -> bool:
            return self._moved or name not in self._inputs or self._inputs[name].version != versions[name]

        if self.source.iceberg:
            found = table_pieces(self._home, self.source, self._listing.snapshot_id)
            versions = {name: f"{version} {self._settings}" for name, (version, _) in found.items()}
            return versions, [piece for name, (_, piece) in found.items() if is_new(name)]
        root, versions, files = self._home.locate(self._listing.root), {}, []
        for encoded, (size, version) in self._listing.files.items():
            path = decoded(encoded)
            versions[name := display(path)] = f"{version} {self._settings}"
            if is_new(name):
                files.append(LakeFile(name, root / path, size, self._options))
        return versions, cut(self._home.config.spark, files)

    def _forget_vanished(self, present: set[str]) -> None:
        vanished = self._inputs.keys() - present
        if not (self._moved or self.source.iceberg or self.source.on_delete == "drop"):
            vanished = {name for name in vanished if is_excluded(self.source, name)}
        for name in vanished:
            del self._inputs[name]
        self._raw.outdated |= vanished
        self._rejects.outdated |= vanished
        self.files_removed = len(vanished)
        if vanished and self.source.path:
            log.info('Removing the rows of %d files that source "%s" no longer has.', len(vanished), self.source.name)

    def _account(self, name: str, results: list[PieceResult], version: str, generation: int) -> Reject | None:
        """Note what reading one file gave, and return the reason if it is rejected whole."""
        earlier = self._inputs.get(name, InputProgress())
        vanished = any(result.vanished for result in results)
        failure = next((result.failure for result in results if result.failure), None)
        if vanished or failure:  # its earlier rows stay until a readable version replaces them
            self._raw.void.add(name)
            self._rejects.void.add(name)
        if vanished:
            log.warning("%s vanished before it could be read.", name)
            return None
        self.files_read += 1
        self._rejects.outdated.add(name)
        if failure:
            self.tally.reject(name, failure.reason, failure.detail)
            self._inputs[name] = earlier.model_copy(update={"version": version})
            return failure
        for result in results:
            self.tally.add(result.tally)
        content = digest([result.digest for result in results])
        if content == earlier.digest:  # touched, not changed
            self._raw.void.add(name)
            generation = earlier.generation
        else:
            self._raw.outdated.add(name)
        self._inputs[name] = InputProgress(
            version=version,
            digest=content,
            generation=generation,
            accepted=sum(result.tally.accepted for result in results),
            text_bytes=sum(result.text_bytes for result in results),
            has_field=any(result.has_field for result in results),
        )
        return None

    def _settle(self, table: str, held: list[PartFile], rows: _Rows) -> list[PartAndInputs]:
        """Return the files that the table is to hold, after rewriting those in which only some rows stay."""
        old = [(part, self._before.holds.get(part.uri, []), rows.outdated) for part in held]
        new = [(part, names, rows.void) for part, names in rows.written]
        kept, tasks, survivors = [], [], []
        for part, names, unwanted in old + new:
            staying = [name for name in names if name not in unwanted]
            if staying and len(staying) == len(names):
                kept.append((part, names))
            elif staying:
                going = sorted(unwanted.intersection(names))
                tasks.append(PurgeTask(table, part, self._home.locate(part.uri), self._tables.data(table), going))
                survivors.append(staying)
        rewritten = run_each(self._home.config.spark, "Replacing changed files' rows", purge, tasks)
        for part, names in rows.written:
            if rows.void.intersection(names):
                self._tables.discard(part)
        return kept + [(part, names) for parts, names in zip(rewritten, survivors, strict=True) for part in parts]

    def _write_failures(self) -> list[PartAndInputs]:
        if not self._failures:
            return []
        buffer = RowBuffer("rejects", ("origin", "input", "reason", "detail"))
        buffer.rows = [(name, name, row.reason, row.detail) for name, row in self._failures.items()]
        rows = buffer.take(source=self.source.name, position=WHOLE_FILE)
        parts = write_part(self._tables.data("rejects"), rows, SCHEMAS["rejects"], (self.source.name,))
        return [(part, sorted(self._failures)) for part in parts]
