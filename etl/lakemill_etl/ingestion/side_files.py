"""Reading users' files that enter no table, such as reference text and questions."""

from collections.abc import Iterator
from typing import Any

from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.providers.etl import PreviewedDocument, PreviewedReject
from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill_etl.ingestion.changes import find_changes
from lakemill_etl.ingestion.ledger import Ledger
from lakemill_etl.ingestion.listing import list_files
from lakemill_etl.readers import records
from lakemill_etl.readers.rows import BadFile, ParsedDocument, Reject, origin


def read_documents(home: Home, source: Source) -> Iterator[PreviewedDocument | PreviewedReject]:
    listing = list_files(home, source)
    for piece in find_changes(home, source, listing, Ledger()).pieces:
        try:
            rows = list(piece.rows())
        except BadFile as bad:
            rows = [bad.row]
        for row in rows:
            place = origin(piece.name, row.position, row.member)
            if isinstance(row, ParsedDocument):
                yield {"doc_id": row.doc_id, "key": row.key, "origin": place, "text": row.utf8.decode()}
            elif isinstance(row, Reject):
                yield {"origin": place, "reason": row.reason, "detail": row.detail}
    for path in listing.not_read:
        yield {"origin": path, "reason": "skipped", "detail": "its format is unknown, or needs an extra"}


def read_records(file: Location) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        for row in records.read_records(file):
            if isinstance(row, Reject):
                raise UsageError(f"Cannot read {origin(file.uri, row.position)}: {row.detail}. Correct it.")
            yield row
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Name one file that exists.") from None
