"""What `data preview` and `data dump` print."""

import logging
from collections.abc import Iterator

from lakemill.chat.transcript import messages_in
from lakemill.errors import UsageError
from lakemill.providers.etl import PreviewedDocument, PreviewedReject
from lakemill.storage import Location
from lakemill_etl.ingestion.outcome import Tally, suggests_chat
from lakemill_etl.ingestion.table_folders import TableFormat, table_at
from lakemill_etl.readers import metadata, read_file
from lakemill_etl.readers.fields import listed
from lakemill_etl.readers.folder_columns import with_folder_columns
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.globs import matches_any
from lakemill_etl.readers.remarks import warn_of_guesses
from lakemill_etl.readers.rows import (
    FOUND_BUT_UNUSABLE,
    MEGABYTE,
    BadFile,
    NotMatching,
    ParsedDocument,
    ParsedRow,
    ReadOptions,
    Reject,
    display,
    key_of,
    origin,
)

log = logging.getLogger(__name__)

_HELD_BACK_BYTES = 16 * MEGABYTE
_SKIPPED_SHOWN = 10


def preview(file: Location, options: ReadOptions) -> Iterator[PreviewedDocument | PreviewedReject]:
    """Yield the rows of a file or a Delta table. The first are held back, as a later fault may reject a file whole."""
    name, rows = _opened(file, options)
    tally, size = Tally(), 0
    held: list[ParsedDocument | Reject] = []
    try:
        for row in _counted(rows, tally):
            held.append(row)
            size += len(row.utf8 if isinstance(row, ParsedDocument) else row.detail) + 200
            if size > _HELD_BACK_BYTES:
                if len(held) > 1:
                    _require_fields(file, held, tally, options)
                yield from (_shown(row, name) for row in held)
                held = []
    except BadFile as bad:
        if size > _HELD_BACK_BYTES:
            log.warning("Ingestion would take none of the rows above: the file is rejected whole.")
        held = [bad.row]
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or file}: {error.strerror}. Name one file.") from None
    if size <= _HELD_BACK_BYTES:
        _require_fields(file, held, tally, options)
    if tally.not_matching:
        log.warning("--where leaves out %s of the rows.", f"{tally.not_matching:,}")
    elif not size and not held:
        log.warning("%s holds no rows.", file)
    yield from (_shown(row, name) for row in held)


def _opened(file: Location, options: ReadOptions) -> tuple[str | None, Iterator[ParsedRow]]:
    """Return a file's name and its rows. A table has no name, as each of its rows names its own file."""
    if (table := table_at(file)) == TableFormat.delta:
        from lakemill_etl.ingestion.delta_tables import DeltaSnapshot  # pyarrow is slow to import

        return None, DeltaSnapshot(file).rows(options)
    if table in (TableFormat.hudi, TableFormat.iceberg):
        raise UsageError(f"{file} is an Apache {table.name.title()} table, which ingestion would refuse as a path.")
    if format_of(file.name, options.format) is None and not matches_any(options.include, file.name):
        raise UsageError(f"Ingestion would skip {file}: its name tells no known format. If it is text, give --format.")
    return display(file.name), _with_remarks_logged(file, with_folder_columns(options, file.uri))


def _counted(rows: Iterator[ParsedRow], tally: Tally) -> Iterator[ParsedDocument | Reject]:
    for row in rows:
        if not isinstance(row, Reject):
            tally.note_columns(row.lacking)
        if isinstance(row, NotMatching):
            tally.not_matching += 1
        else:
            yield row


def _with_remarks_logged(file: Location, options: ReadOptions) -> Iterator[ParsedRow]:
    remarks = yield from read_file(file, options)
    warn_of_guesses({str(file): remarks})
    if parts := remarks.skipped:
        more = f"; and {len(parts) - _SKIPPED_SHOWN:,} more" * (len(parts) > _SKIPPED_SHOWN)
        log.warning("Skipped in %s: %s%s.", file, "; ".join(parts[:_SKIPPED_SHOWN]), more)


def _require_fields(file: Location, rows: list[ParsedDocument | Reject], tally: Tally, options: ReadOptions) -> None:
    absent = [row.detail for row in rows if isinstance(row, Reject) and row.reason == "missing_field"]
    if absent and all(isinstance(row, Reject) and row.reason not in FOUND_BUT_UNUSABLE for row in rows):
        details = ", and ".join(list(dict.fromkeys(absent))[:3])
        other = " For conversations, give --kind chat." * suggests_chat(options.kind, details)
        raise UsageError(f"{file} has {details}. Name the text field with --text-field.{other}")
    for flag, columns in (
        ("where", options.where_columns),
        ("text-field", options.text_fields),
        ("metadata", options.metadata),
    ):
        if names := " or ".join(f'"{column}"' for column in columns if column in (tally.lacking or ())):
            problem = f"No row of {file} has a column {names} (found: {listed(list(tally.found))}). Correct --{flag}."
            if flag != "metadata":
                raise UsageError(problem)
            log.warning("%s", problem)


def _shown(row: ParsedDocument | Reject, name: str | None) -> PreviewedDocument | PreviewedReject:
    if name is None:
        name, row = row.member or "", row._replace(member=None)
    place = origin(name, row.position, row.member)
    if isinstance(row, Reject):
        return {"origin": place, "reason": row.reason, "detail": row.detail}
    shown = PreviewedDocument(doc_id=row.doc_id, key=key_of(row, name), origin=place, text=row.utf8.decode())
    if row.metadata is not None:
        shown["metadata"] = metadata.decoded(row.metadata)
    if messages := messages_in(shown["text"]):
        shown["messages"] = [message._asdict() for message in messages]
    return shown
