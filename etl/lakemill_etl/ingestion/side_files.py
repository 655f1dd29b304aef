"""Reading users' files that enter no table, such as reference text and questions."""

from collections.abc import Iterator
from typing import Any

from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.providers.etl import PreviewedDocument, PreviewedReject
from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill_etl.ingestion.listing import decoded, list_files
from lakemill_etl.readers import read_file, records
from lakemill_etl.readers.rows import BadFile, ParsedDocument, ReadOptions, Reject, display, origin


def read_documents(home: Home, source: Source) -> Iterator[PreviewedDocument | PreviewedReject]:
    listing, options = list_files(home, source), ReadOptions.of(source, home.config.ingest)
    for path in sorted(map(decoded, listing.files)):
        try:
            rows = list(read_file(home.locate(listing.root) / path, options))
        except BadFile as bad:
            rows = [bad.row]
        for row in rows:
            place = origin(display(path), row.position, row.member)
            if isinstance(row, ParsedDocument):
                yield {"doc_id": row.doc_id, "key": row.key, "origin": place, "text": row.utf8.decode()}
            elif isinstance(row, Reject):
                yield {"origin": place, "reason": row.reason, "detail": row.detail}
    for path in listing.skipped:
        yield {"origin": path, "reason": "skipped", "detail": "it has no format that is read"}


def read_records(file: Location) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        for row in records.read_records(file):
            if isinstance(row, Reject):
                raise UsageError(f"Cannot read {origin(file.uri, row.position)}: {row.detail}. Correct it.")
            yield row
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Name one file that exists.") from None
