"""Where `raw` differs from a lake: the files that are not read, and the deleted files whose rows stay."""

from dataclasses import dataclass
from typing import Self

from lakemill.config.sources import Source
from lakemill_etl.ingestion.ledger import Ledger
from lakemill_etl.ingestion.listing import Listing, decoded, is_excluded
from lakemill_etl.readers.rows import display


@dataclass(frozen=True)
class Omissions:
    skipped: int  # files, and parts of files such as an archive's images
    skipped_files: list[str]  # all the files, and the first parts of each
    vanished_files: list[str]  # those that have rows
    vanished_rows: int

    @classmethod
    def of(cls, listing: Listing, ledger: Ledger) -> Self:
        partly_read = {name: item for name, item in ledger.inputs.items() if item.skipped}
        parts = [f"{name}/{part}" for name, item in partly_read.items() for part in item.skipped_parts]
        rows = {name: item.accepted for name in ledger.vanished if (item := ledger.inputs[name]).accepted}
        skipped = len(listing.not_read) + sum(item.skipped for item in partly_read.values())
        return cls(skipped, listing.not_read + parts, list(rows), sum(rows.values()))


def kept_though_deleted(source: Source, listing: Listing, ledger: Ledger) -> list[str]:
    """Name the inputs that the lake no longer has, and whose rows `on_delete` keeps. It keeps none of a table's."""
    if source.on_delete == "drop":
        return []
    in_tables = tuple(display(listing.prefix_of(decoded(table))) for table in listing.tables)
    absent = ledger.inputs.keys() - {display(decoded(path)) for path in listing.files} - set(listing.not_read)
    return sorted(name for name in absent if not name.startswith(in_tables) and not is_excluded(source, name))
