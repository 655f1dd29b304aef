"""What `data preview` and `data dump` print."""

import logging
from collections.abc import Iterator
from typing import Any

from lakemill.errors import UsageError
from lakemill.providers.etl import PreviewedDocument, PreviewedReject
from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill_etl.readers import read_file
from lakemill_etl.readers.encoding import GUESSED
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.rows import (
    FOUND_BUT_UNUSABLE,
    MEGABYTE,
    BadFile,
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


def preview(file: Location, options: ReadOptions) -> Iterator[PreviewedDocument | PreviewedReject]:
    """Yield a file's rows. The first are held back, since a fault further on may reject the file whole."""
    if format_of(file.name, options.format) is None:
        raise UsageError(f"Ingestion would skip {file}: its name tells no known format. If it is text, give --format.")
    name, held, size = display(file.name), [], 0
    try:
        for row in _rows(file, options):
            held.append(row)
            size += len(row.utf8 if isinstance(row, ParsedDocument) else row.detail) + 200
            if size > _HELD_BACK_BYTES:
                if len(held) > 1:
                    _require_field(file, held)
                yield from (_shown(row, name) for row in held)
                held = []
    except BadFile as bad:
        if size > _HELD_BACK_BYTES:
            log.warning("Ingestion would take none of the rows above: the file is rejected whole.")
        held = [bad.row]
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Name one file.") from None
    if not size and not held:
        log.warning("%s holds no rows.", file)
    if size <= _HELD_BACK_BYTES:
        _require_field(file, held)
    yield from (_shown(row, name) for row in held)


def dump(home: Home, name: str) -> Iterator[dict[str, Any]]:
    from lakemill_etl.tables.parts import read_part
    from lakemill_etl.tables.store import existing_table

    found = existing_table(home, "raw")
    if found is None:
        raise UsageError(f'Pipeline "{home.config.name}" has no tables in {home.root} yet. Start with: lakemill run')
    tables = found[0]
    table = tables.find(name)
    for part in tables.parts(table) if table else []:
        for rows in read_part(home.locate(part.uri)):
            yield from rows.to_pylist()


def _rows(file: Location, options: ReadOptions) -> Iterator[ParsedRow]:
    if (yield from read_file(file, options)):
        log.warning(GUESSED, file, "--encoding")


def _require_field(file: Location, rows: list[ParsedRow]) -> None:
    absent = next((row for row in rows if isinstance(row, Reject) and row.reason == "missing_field"), None)
    if absent and all(isinstance(row, Reject) and row.reason not in FOUND_BUT_UNUSABLE for row in rows):
        raise UsageError(f"{file} has {absent.detail}. Name the text field with --text-field.")


def _shown(row: ParsedRow, name: str) -> PreviewedDocument | PreviewedReject:
    if isinstance(row, Reject):
        return {"origin": origin(name, row.position), "reason": row.reason, "detail": row.detail}
    return {
        "doc_id": row.doc_id,
        "key": key_of(row, name),
        "origin": origin(name, row.position),
        "text": row.utf8.decode(),
    }
