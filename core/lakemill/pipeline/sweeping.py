"""Deleting the cached results of a stage that nothing uses.

A cache holds STAGE/FINGERPRINT/work*/, and in that the attempts beside what they share, such as checkpoints. An attempt
stays if a file in it is in use. What attempts share stays if anything in their work folder is.
"""

from typing import Any

from lakemill.pipeline.cache import MANIFEST, read_manifest
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.stage import CachedStage
from lakemill.storage import Location
from lakemill.storage.artifacts import InUse
from lakemill.storage.home import Home
from lakemill.storage.leases import confirm_held

_Folder = tuple[str, ...]  # a work folder or an attempt, as the steps of its path below `stages`


def delete_listed(location: Location, dry_run: bool) -> int:
    """Delete what was chosen under this thread's leases, unless one has been lost since. Returns the bytes."""
    size = sum(file.size for file in location.walk())
    if not dry_run:
        confirm_held()
        location.delete()  # it stops at the file where a lease is lost
    return size


class Sweeper:
    def __init__(self, home: Home, needed: InUse, lineage: InUse, dry_run: bool) -> None:
        """What `needed` names stays whole. What only `lineage` names, that of older versions, loses its bulk."""
        self._stages = f"/pipelines/{home.config.name}/stages/"  # whatever precedes it: `home` may be a copy
        self._needed, self._lineage, self._dry_run = self._folders(needed), self._folders(lineage), dry_run

    def sweep(self, stage: CachedStage[Any], stored: StoredResults) -> int:
        """Return the bytes freed. The caller holds the stage's lease."""
        freed = 0
        for entry in stored.entries():
            if manifest := read_manifest(entry / MANIFEST):
                used = self._folders(stage.in_use(manifest.outcome) | InUse.of([manifest.work]))
                if not used <= self._needed:  # first, so that no result is ever half there
                    freed += self._delete(entry / MANIFEST)
            freed += sum(self._sweep_work(stage, work) for work in entry.children() if work.name.startswith("work"))
            if not entry.children():
                self._delete(entry)
        return freed

    def forget_expired(self, stage: CachedStage[Any], stored: StoredResults, snapshots: frozenset[int]) -> int:
        """Withdraw the unneeded results that name a snapshot beyond the existing `snapshots`, as none can be reused."""
        freed = 0
        for entry in stored.entries():
            manifest = read_manifest(entry / MANIFEST)
            if not manifest or self._folder(manifest.work) in self._needed:
                continue
            if not stage.in_use(manifest.outcome).snapshots <= snapshots:
                freed += self._delete(entry if len(entry.children()) == 1 else entry / MANIFEST)
        return freed

    def _delete(self, location: Location) -> int:
        return delete_listed(location, self._dry_run)

    def _sweep_work(self, stage: CachedStage[Any], work: Location) -> int:
        if self._folder(work.uri) not in self._needed | self._lineage:
            return self._delete(work)
        freed = 0
        for part in work.children():
            if (folder := self._folder(part.uri)) not in self._needed:
                freed += sum(map(self._delete, list(stage.bulk(part)) if folder in self._lineage else [part]))
        return freed

    def _folders(self, in_use: InUse) -> set[_Folder]:
        folders = {self._folder(uri) for uri in in_use.files if self._stages in uri}
        return folders | {folder[:3] for folder in folders}

    def _folder(self, uri: str) -> _Folder:
        """Return the attempt that holds a file, or else its work folder."""
        steps = tuple(uri.rpartition(self._stages)[2].split("/"))
        return steps[:4] if len(steps) > 3 and steps[3].startswith("attempt-") else steps[:3]
