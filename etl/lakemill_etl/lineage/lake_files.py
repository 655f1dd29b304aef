"""What `trace doc` says of a lake's files: that one is skipped, or is deleted while its rows stay."""

from contextlib import suppress
from functools import cache

from lakemill.errors import LakemillError
from lakemill.lineage.documents import Appearance
from lakemill_etl.ingestion.ledger import read_ledger
from lakemill_etl.ingestion.listing import list_files
from lakemill_etl.ingestion.omissions import Omissions
from lakemill_etl.tables.store import Tables


def with_deleted_files(tables: Tables, rows: list[Appearance]) -> list[Appearance]:
    """Mark the rows whose file had left the lake when it was last ingested."""
    vanished = cache(lambda source: set(read_ledger(tables, tables.find("raw"), source).vanished))

    def is_deleted(row: Appearance) -> bool:
        # An origin is a file's name, and then perhaps an archive's member and a line.
        names = [row.origin, *(row.origin[:end] for end, mark in enumerate(row.origin) if mark in ":/")]
        return row.fate not in ("replaced", "erased") and not vanished(row.source).isdisjoint(names)

    return [row.model_copy(update={"file_deleted": True}) if is_deleted(row) else row for row in rows]


def skipped_files(tables: Tables, name: str) -> list[Appearance]:
    """Find the sources that have a file at this path, and do not read it."""
    found = []
    for source in tables.home.config.sources:
        with suppress(LakemillError):  # the lake need not be within this machine's reach
            if source.path:
                listing = list_files(tables.home, source)
                omitted = Omissions.of(listing, read_ledger(tables, tables.find("raw"), source.name))
                if name in omitted.skipped_files:
                    extra = next((extra for extra, names in listing.needing.items() if name in names), None)
                    reason = f'it needs the "{extra}" extra' if extra else "it is of no known format, or is not data"
                    found.append(Appearance(source=source.name, origin=name, fate="skipped", reason=reason))
    return found
