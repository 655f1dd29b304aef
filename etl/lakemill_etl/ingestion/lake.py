"""Bringing `raw` and `rejects` up to date with one source's files."""

import logging
from dataclasses import dataclass, field, replace

from lakemill.config.sources import Source
from lakemill.errors import LakemillError, UsageError
from lakemill.lineage.erasures import Blocklist
from lakemill.storage.hashing import digest
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.batches import RowBuffer
from lakemill_etl.ingestion.changes import Changes, find_changes, settings_mark
from lakemill_etl.ingestion.ledger import InputProgress, Ledger
from lakemill_etl.ingestion.listing import Listing
from lakemill_etl.ingestion.omissions import kept_though_deleted
from lakemill_etl.ingestion.outcome import Tally, check_columns, check_field, check_share
from lakemill_etl.ingestion.pieces import pack
from lakemill_etl.ingestion.tasks import PartAndInputs, PieceResult, PurgeTask, ReadTask, purge, read_pieces
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.remarks import warn_of_guesses
from lakemill_etl.readers.rows import WHOLE_FILE, ReadOptions, Reject
from lakemill_etl.spark.jobs import run_each
from lakemill_etl.tables.parts import PartFile, write_part
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import Tables, retrying

log = logging.getLogger(__name__)

# A lake of these may hold other files by the way, such as a workbook, whose rejects must not stop its pipeline.
_PLAIN_FORMATS = {"jsonl", "json", "csv", "tsv", "parquet", "text", "lines", "html"}
_SKIPPED_PARTS_NAMED = 5


def place_of(source: Source) -> str:
    return source.iceberg.table if source.iceberg else source.path or ""


@dataclass
class _Rows:
    """What an update changes in one table: the files that it wrote, and the inputs whose rows must go."""

    written: list[PartAndInputs] = field(default_factory=list)
    void: set[str] = field(default_factory=set)  # inputs whose rows in `written` do not count
    outdated: set[str] = field(default_factory=set)  # inputs whose earlier rows go
    generations: dict[str, int] = field(default_factory=dict)  # inputs whose rows in `written` keep an earlier one


class LakeUpdate:
    """Ingests one source's changed files. Call `read`, `check` and `commit`; only the last changes a table."""

    def __init__(self, tables: Tables, source: Source, listing: Listing) -> None:
        self._tables, self._home, self.source, self._listing = tables, tables.home, source, listing
        self._options = ReadOptions.of(source, self._home.config.ingest)
        self._settings = settings_mark(self._options)
        raw = tables.load("raw")
        self._started_from = ledgers.pointer(raw, source.name)
        stored = ledgers.read_ledger(tables, raw, source.name)
        self._before = stored if stored.kind == "files" else Ledger()
        self._moved = self._before.place != place_of(source)
        self._inputs = dict(self._before.inputs)
        self._raw, self._rejects = _Rows(), _Rows()
        self._failures: dict[str, Reject] = {}
        self._sent = False  # a commit has been tried, and the table may list the written files
        self._changes = Changes()
        self._vanished: list[str] = []
        self._plain = Tally()  # of the files in _PLAIN_FORMATS, and of tables
        self.tally = Tally()
        self.files_read = self.files_removed = 0
        self.warnings: list[str] = []

    def read(self) -> None:
        self._changes = find_changes(self._home, self.source, self._listing, Ledger() if self._moved else self._before)
        versions, pieces = self._changes.versions, self._changes.pieces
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
        remarks = {
            file: each.remarks for file, results in by_file.items() for each in results if each.remarks is not None
        }
        self.warnings += warn_of_guesses(remarks, f'source "{name}"')

    def check(self) -> None:
        config, inputs, judged = self._home.config, self._inputs, self.tally
        if judged.rejected and any(item.accepted and self._is_plain(name) for name, item in inputs.items()):
            judged = replace(self._plain, accepted=self.tally.accepted, not_matching=self.tally.not_matching)
        fresh = [item for item in inputs.values() if item.version.endswith(self._settings)]
        check_field(config, self.source, judged, ever_found=any(item.has_field for item in fresh))
        columns = {column for item in fresh for column in item.columns}
        self.warnings += check_columns(config, self.source, self.tally, ever_found=columns)
        check_share(config, self.source, judged, has_documents=any(item.accepted for item in inputs.values()))

    def abandon(self) -> None:
        """Delete the files that were written, unless they may have been committed."""
        for part, _ in () if self._sent else self._raw.written + self._rejects.written:
            self._tables.discard(part)

    def commit(self) -> None:
        progress = {
            "place": place_of(self.source),
            "inputs": self._inputs,
            "vanished": self._vanished,
            "tables": self._changes.tables,
            "compacted": self._changes.compacted,
        }
        if self._before.model_copy(update=progress) == self._before and not self.files_read:
            return
        tables, name = self._tables, self.source.name
        held = [part for part in tables.parts(tables.load("raw")) if part.partition[0] == name]
        raw = self._settle("raw", held, self._raw)
        rejects = self._settle("rejects", self._before.rejects, self._rejects) + self._write_failures()
        stored = {"holds": {part.uri: names for part, names in raw + rejects}, "rejects": [part for part, _ in rejects]}
        ledger = self._before.model_copy(update=progress | stored)
        before, after = set(held), {part for part, _ in raw}

        def attempt() -> None:
            table = tables.load("raw")
            if ledgers.pointer(table, name) != self._started_from:
                raise LakemillError(f'Another run ingested source "{name}" meanwhile. Run this one again.')
            self._sent = True
            ledgers.commit_source(tables, table, name, ledger, after - before, before - after, "lake")

        with ledgers.writers_lease(tables):
            retrying(attempt)

    def _is_plain(self, name: str) -> bool:
        in_table = self.source.iceberg or name in self._changes.table_of
        return bool(in_table) or format_of(name.rpartition("/")[2], self.source.format) in _PLAIN_FORMATS

    def _forget_vanished(self, present: set[str]) -> None:
        """Remove the inputs that the source no longer has, but for deleted files whose rows it is to keep."""
        vanished = self._inputs.keys() - present
        if vanished and self.source.path and not self._moved:
            self._vanished = kept_though_deleted(self.source, self._listing, self._before)
            waiting = {name for names in self._listing.needing.values() for name in names}
            vanished -= waiting.union(self._vanished)  # an extra that is missing on this machine deletes nothing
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
        if (vanished or failure) and (table := self._changes.table_of.get(name)):
            raise UsageError(
                f"{name}, a file of version {table.version} of the Delta table {table.folder}, is "
                f"{f'damaged ({failure.detail})' if failure else 'missing'}. If the table has been vacuumed since this "
                "run began, start a new run. Otherwise restore the file, or name it under the source's exclude."
            )
        if vanished or failure:  # its earlier rows stay until a readable version replaces them
            self._raw.void.add(name)
            self._rejects.void.add(name)
        if vanished:
            log.warning("%s vanished before it could be read.", name)
            return None
        self.files_read += 1
        self._rejects.outdated.add(name)
        tally = Tally()
        if failure:
            tally.reject(name, failure.reason, failure.detail)
        for result in () if failure else results:
            tally.add(result.tally)
        self.tally.add(tally)
        if tally.rejected and self._is_plain(name):
            self._plain.add(tally)
        if failure:
            self._inputs[name] = earlier.model_copy(update={"version": version})
        else:
            self._inputs[name] = self._progress(name, results, tally, version, generation)
        return failure

    def _progress(
        self, name: str, results: list[PieceResult], tally: Tally, version: str, generation: int
    ) -> InputProgress:
        """Decide whether a file's new rows replace its earlier ones, and return its entry in the ledger."""
        earlier, described = self._inputs.get(name, InputProgress()), [result.metadata_digest for result in results]
        content, metadata = digest([result.digest for result in results]), digest(described) if any(described) else ""
        text_bytes = sum(result.text_bytes for result in results)
        # An erasure leaves a digest that no reading gives. Then the same file giving as much text has to do.
        as_before = earlier.version.rpartition(" ")[0], earlier.accepted, earlier.text_bytes
        has_same_text = content == earlier.digest or as_before == (
            version.rpartition(" ")[0],
            tally.accepted,
            text_bytes,
        )
        if (content, metadata) == (earlier.digest, earlier.metadata_digest):  # touched, not changed
            self._raw.void.add(name)
        else:
            self._raw.outdated.add(name)
            if has_same_text and generation != earlier.generation:  # age decides among duplicates
                self._raw.generations[name] = earlier.generation
        skipped = [part for result in results if result.remarks is not None for part in result.remarks.skipped]
        return InputProgress(
            version=version,
            digest=content,
            metadata_digest=metadata,
            generation=earlier.generation if has_same_text else generation,
            accepted=tally.accepted,
            text_bytes=text_bytes,
            not_matching=tally.not_matching,
            has_field=any(result.has_field for result in results),
            columns=tally.columns_had(self._options),
            skipped=len(skipped),
            skipped_parts=skipped[:_SKIPPED_PARTS_NAMED],
        )

    def _settle(self, table: str, held: list[PartFile], rows: _Rows) -> list[PartAndInputs]:
        """Return the files that the table is to hold, after rewriting those in which only some rows stay."""
        old = [(part, self._before.holds.get(part.uri, []), rows.outdated, False) for part in held]
        new = [(part, names, rows.void, True) for part, names in rows.written]
        kept, tasks, survivors, superseded = [], [], [], []
        for part, names, unwanted, is_new in old + new:
            staying = [name for name in names if name not in unwanted]
            aged = {name: rows.generations[name] for name in staying if is_new and name in rows.generations}
            if staying and len(staying) == len(names) and not aged:
                kept.append((part, names))
                continue
            if staying:
                file, going = self._home.locate(part.uri), sorted(unwanted.intersection(names))
                tasks.append(PurgeTask(table, part, file, self._tables.data(table), going, aged))
                survivors.append(staying)
            if is_new:
                superseded.append(part)
        rewritten = run_each(self._home.config.spark, "Replacing changed files' rows", purge, tasks)
        for part in superseded:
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
