"""Keeping a run that listed a source long ago from undoing what a later run has ingested."""

import logging
from collections.abc import Mapping
from datetime import UTC, datetime

from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.storage.artifacts import Record
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.records import read_hint
from lakemill_etl.ingestion.lake import place_of
from lakemill_etl.ingestion.listing import Listing
from lakemill_etl.ingestion.sources import list_source
from lakemill_etl.readers.rows import ReadOptions

log = logging.getLogger(__name__)


class _Used(Record):
    """The listing by which a source was last ingested, even if that changed nothing."""

    listing: str  # its digest
    settings: str  # a digest of what chose and read its files
    run_started: datetime  # the listing was made after this,
    used: datetime  # and before this


class ListingOrder:
    """One run's view of the listings that were used before it. The caller holds the lease of `ingest_lake`."""

    def __init__(self, home: Home, run_started: datetime) -> None:
        self._home, self._run_started = home, run_started
        self._file = home.pipeline / "ingested" / "listings.json"
        stored = read_hint(self._file, dict[str, _Used])
        self._is_damaged, self._used = stored is None and self._file.exists(), stored or {}

    def newest(self, source: Source, pinned: Listing) -> Listing:
        """Return the run's own listing, or a fresh one if the source may have been ingested by a newer one."""
        last = self._used.get(source.name)
        overtaken = last and self._run_started < last.run_started <= datetime.now(UTC)
        if last and overtaken and last.settings != self._settings(source):
            raise UsageError(f'A later run has ingested source "{source.name}" with other settings. Start a new run.')
        if self._is_damaged or (last and last.used > self._run_started and last.listing != _digest(pinned)):
            log.info('Source "%s" was ingested after this run began, so it is listed again.', source.name)
            return list_source(self._home, source)
        return pinned

    def note(self, listings: Mapping[str, Listing]) -> None:
        """Record that these listings are in use. Call it before committing, so that no crash can skip it."""
        for source in self._home.config.sources:
            if source.name in listings:
                last, started = self._used.get(source.name), self._run_started
                self._used[source.name] = _Used(
                    listing=_digest(listings[source.name]),
                    settings=self._settings(source),
                    run_started=max(started, last.run_started) if last else started,
                    used=datetime.now(UTC),
                )
        self._file.write_json({name: used.model_dump(mode="json") for name, used in self._used.items()})

    def _settings(self, source: Source) -> str:
        reading = ReadOptions.of(source, self._home.config.ingest).content_id
        return digest([place_of(source), source.exclude, source.on_delete, reading])


def _digest(listing: Listing) -> str:
    return digest(listing.model_dump(mode="json"))
