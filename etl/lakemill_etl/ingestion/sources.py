"""Finding out what a lake source holds now, whether it is files or someone else's Iceberg table."""

import logging

from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.storage.home import Home
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.iceberg_source import load_table
from lakemill_etl.ingestion.lake import place_of
from lakemill_etl.ingestion.listing import Listing, list_files, why_empty
from lakemill_etl.readers.rows import ReadOptions

log = logging.getLogger(__name__)


def list_source(home: Home, source: Source) -> Listing:
    """List a source. An empty one is refused, unless the rows that earlier runs read from it are being kept."""
    ReadOptions.of(source, home.config.ingest)  # refuses a `where` that is no condition
    if source.iceberg:
        return Listing(snapshot_id=load_table(home, source).metadata.current_snapshot_id)
    listing = list_files(home, source)
    if listing.is_empty:
        problem = why_empty(home, source, listing)
        earlier = ledgers.stored_ledger(home, source.name)
        if source.on_delete == "drop" or earlier.place != place_of(source) or not earlier.accepted:
            raise UsageError(problem)
        if not listing.tables:  # else the rows were those of a part of a table that has been emptied, and they go
            log.warning("%s Going on with the %s rows read from it earlier.", problem, f"{earlier.accepted:,}")
    return listing
