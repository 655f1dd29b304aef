"""Finding all that one stage has stored, in its cache and in the records of runs."""

from collections.abc import Iterator
from dataclasses import dataclass

from lakemill.pipeline.cache import MANIFEST, Manifest, read_manifest
from lakemill.pipeline.runs import Run, StageRecord
from lakemill.storage import Location
from lakemill.storage.home import Home


@dataclass(frozen=True)
class StoredResults:
    home: Home
    stage: str

    @property
    def folder(self) -> Location:
        return self.home.stages / self.stage

    def entries(self) -> list[Location]:
        """List the cache's folders, one for each fingerprint."""
        return [entry for entry in self.folder.children() if entry.name.isalnum()]

    def work_folders(self) -> list[Location]:
        return [work for entry in self.entries() for work in entry.children() if work.name.startswith("work")]

    def manifests(self) -> Iterator[tuple[Location, Manifest]]:
        """Yield each published result, with the file whose deletion withdraws it."""
        for entry in self.entries():
            if manifest := read_manifest(entry / MANIFEST):
                yield entry / MANIFEST, manifest

    def records(self) -> Iterator[tuple[Run, StageRecord]]:
        """Yield each run in which the stage gave a result, with the record that holds it."""
        for run in Run.newest_first(self.home):
            if (record := run.records().get(self.stage)) and record.has_result:
                yield run, record
