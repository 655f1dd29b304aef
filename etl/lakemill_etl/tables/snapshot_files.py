"""Listing the files of many snapshots at once. They share most manifests, so each is read one time."""

from collections.abc import Collection, Iterable

from pyiceberg.manifest import ManifestFile
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Operation, Snapshot

from lakemill_etl.tables.fileio import from_iceberg
from lakemill_etl.tables.store import Tables

Files = dict[str, int]  # each data file's URI, and the sequence number of the commit that added it


class SnapshotFiles:
    def __init__(self, tables: Tables, table: Table) -> None:
        self._tables, self._io = tables, table.io
        self._manifests: dict[int, list[ManifestFile]] = {}
        self._files: dict[str, Files] = {}

    def manifests(self, snapshot: Snapshot) -> list[ManifestFile]:
        if snapshot.snapshot_id not in self._manifests:
            with self._tables.errors():
                self._manifests[snapshot.snapshot_id] = snapshot.manifests(self._io)
        return self._manifests[snapshot.snapshot_id]

    def held_by(self, snapshots: Collection[Snapshot]) -> Files:
        """List the files that any of these snapshots holds. One that another only appends to is not even opened."""
        appended_to = {s.parent_snapshot_id for s in snapshots if s.summary and s.summary.operation == Operation.APPEND}
        manifests = self._distinct(snapshot for snapshot in snapshots if snapshot.snapshot_id not in appended_to)
        return {uri: number for manifest in manifests for uri, number in self._listed(manifest).items()}

    def without(self, snapshots: Collection[Snapshot], files: set[str]) -> list[Snapshot]:
        """Return those of the snapshots that hold none of the files."""
        if files.isdisjoint(self.held_by(snapshots)):
            return list(snapshots)
        holding = {each.manifest_path for each in self._distinct(snapshots) if not files.isdisjoint(self._listed(each))}
        return [each for each in snapshots if holding.isdisjoint(m.manifest_path for m in self.manifests(each))]

    def _distinct(self, snapshots: Iterable[Snapshot]) -> Iterable[ManifestFile]:
        return {manifest.manifest_path: manifest for each in snapshots for manifest in self.manifests(each)}.values()

    def _listed(self, manifest: ManifestFile) -> Files:
        if manifest.manifest_path not in self._files:
            is_empty = not (manifest.has_added_files() or manifest.has_existing_files())  # it only records deletions
            with self._tables.errors():
                entries = [] if is_empty else manifest.fetch_manifest_entry(self._io)
            self._files[manifest.manifest_path] = {
                from_iceberg(entry.data_file.file_path): entry.sequence_number or 0 for entry in entries
            }
        return self._files[manifest.manifest_path]
