"""A table's snapshots against their files, and dropping the snapshots that cannot be read."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pyiceberg.manifest import ManifestFile, read_manifest_list
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot

from lakemill.storage.problems import Depth, Flaw, Survey
from lakemill.storage.records import DamagedFile
from lakemill_etl.tables.fileio import from_iceberg
from lakemill_etl.tables.parts import PartFile, read_part
from lakemill_etl.tables.store import Tables, part_of


@dataclass
class Contents:
    """What could be read of one snapshot."""

    parts: list[PartFile] = field(default_factory=list)  # those that are whole
    flaws: dict[str, Flaw] = field(default_factory=dict)  # by file


class SnapshotReader:
    """Reads each manifest and checks each file once, since snapshots share them."""

    def __init__(self, survey: Survey, table: Table) -> None:
        self._survey, self._table = survey, table
        self._manifests: dict[str, Contents] = {}
        self._parts: dict[str, Flaw | None] = {}

    def read(self, snapshot: Snapshot | None) -> Contents:
        return self.read_list(from_iceberg(snapshot.manifest_list)) if snapshot else Contents()

    def read_list(self, uri: str) -> Contents:
        if flaw := self._survey.flaw(uri):
            return Contents(flaws={uri: flaw})
        whole = Contents()
        for manifest in self.manifests(uri):
            if manifest.manifest_path not in self._manifests:
                self._manifests[manifest.manifest_path] = self._read_manifest(manifest)
            whole.parts += self._manifests[manifest.manifest_path].parts
            whole.flaws |= self._manifests[manifest.manifest_path].flaws
        return whole

    def manifests(self, manifest_list: str) -> Iterator[ManifestFile]:
        return read_manifest_list(self._table.io.new_input(manifest_list))

    def flaw(self, part: PartFile) -> Flaw | None:
        if part.uri not in self._parts:
            self._parts[part.uri] = part_flaw(self._survey, part)
        return self._parts[part.uri]

    def _read_manifest(self, manifest: ManifestFile) -> Contents:
        uri = from_iceberg(manifest.manifest_path)
        if flaw := self._survey.flaw(uri, manifest.manifest_length):
            return Contents(flaws={uri: flaw})
        try:
            parts = [part_of(entry.data_file) for entry in manifest.fetch_manifest_entry(self._table.io)]
        except FileNotFoundError:
            return Contents(flaws={uri: "missing"})
        except Exception:  # Avro's decoders raise whatever the bytes lead them to
            return Contents(flaws={uri: "damaged"})
        flaws = {part.uri: flaw for part in parts if (flaw := self.flaw(part))}
        return Contents([part for part in parts if part.uri not in flaws], flaws)


def part_flaw(survey: Survey, part: PartFile) -> Flaw | None:
    flaw = survey.flaw(part.uri, part.size)
    if flaw is None and survey.depth == Depth.DEEP:
        try:  # each page has a checksum
            return None if sum(map(len, read_part(survey.home.locate(part.uri)))) == part.rows else "changed"
        except DamagedFile:
            return "changed"
    return flaw


def drop_snapshots(tables: Tables, name: str, going: set[int]) -> None:
    """Expire snapshots whatever names them. Without its current one, the table is empty."""
    table = tables.load(name)
    going = going & {snapshot.snapshot_id for snapshot in table.snapshots()}
    with tables.errors():
        for ref in [ref for ref, target in table.refs().items() if target.snapshot_id in going]:
            table.manage_snapshots().remove_tag(ref).commit()  # a branch goes the same way
        if going:
            table.maintenance.expire_snapshots().by_ids(sorted(going)).commit()
