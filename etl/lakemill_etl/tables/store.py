"""Opening the pipeline's tables, listing their files and committing to them."""

import os
import random
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

import pyarrow as pa
from pyiceberg import types
from pyiceberg.exceptions import NamespaceAlreadyExistsError, NoSuchNamespaceError, NoSuchTableError
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.transforms import IdentityTransform
from pyiceberg.typedef import Record

from lakemill.errors import LakemillError, UsageError
from lakemill.home import Home
from lakemill.storage import Location
from lakemill_etl.tables.catalog import CONFLICTS, catalog_errors, connect, describe, sqlite_file
from lakemill_etl.tables.fileio import from_iceberg, to_iceberg
from lakemill_etl.tables.parts import Part
from lakemill_etl.tables.schemas import PARTITIONS, SCHEMAS

T = TypeVar("T")

RAW_TAG = "lakemill-curated-"  # then a snapshot id: `stream` expires old snapshots of `raw`, but no tagged one
# In the summary of a snapshot of `curated`: the snapshots of other tables that go with it.
CURATED_WITH = {"raw": "lakemill.raw-snapshot-id", "dropped": "lakemill.dropped-snapshot-id"}
_OWNER = "lakemill.pipeline"
_DOC_ID = 1  # its field id, in every table that has one
_ATTEMPTS = 12
_PROPERTIES = {
    "format-version": "2",
    # PyIceberg would repeat a commit that lost a race without looking at what won, and so land a batch twice.
    "commit.retry.num-retries": "0",
    "commit.manifest-merge.enabled": "true",
    "commit.manifest.min-count-to-merge": "20",
    "write.metadata.delete-after-commit.enabled": "true",
    "write.metadata.previous-versions-max": "50",
}


class Tables:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._settings = home.config.catalog
        self._catalog = connect(home, self._settings)
        name = home.config.name
        self.namespace = name.lower().replace("-", "_") if self._settings.type == "glue" else name

    def folder(self, name: str) -> Location:
        return self.home.warehouse / self.home.config.name / name

    def data(self, name: str) -> Location:
        return self.folder(name) / "data"

    def find(self, name: str) -> Table | None:
        with self.errors():
            try:
                table = self._catalog.load_table((self.namespace, name))
            except (NoSuchTableError, NoSuchNamespaceError):
                return None
        owner = table.properties.get(_OWNER)
        if owner != self.home.pipeline.uri and (owner is None or self._settings.type != "sqlite"):
            raise UsageError(
                f"{self.namespace}.{name} in {describe(self.home, self._settings)} belongs to "
                f"{owner or 'another program'}. Give this pipeline another name, or another catalog."
            )
        return table

    def owns(self, table: Table) -> bool:
        """False in a home that was copied or moved."""
        return table.properties.get(_OWNER) == self.home.pipeline.uri

    def load(self, name: str) -> Table:
        """The table as it is now, created if need be."""
        if table := self.find(name):
            return table
        with self.home.lease("catalog", "creating tables"), self.errors():
            with suppress(NamespaceAlreadyExistsError):
                self._catalog.create_namespace(self.namespace)
            return self.find(name) or self._create(name)

    def parts(self, table: Table, snapshot_id: int | None = None) -> list[Part]:
        """The files of a snapshot, by default the current one, by partition and then doc_id."""
        parts = [_part(file) for file in self._files(table, snapshot_id)]
        return sorted(parts, key=lambda part: (part.partition, part.id_range or (), part.uri))

    def commit(
        self,
        table: Table,
        add: Iterable[Part] = (),
        remove: Iterable[Part] = (),
        properties: Mapping[str, str] | None = None,
        summary: Mapping[str, str] | None = None,
    ) -> int:
        """One atomic change, which fails with one of CONFLICTS if the table has moved since it was loaded."""
        gone = {part.uri for part in remove}
        with self.errors(), table.transaction() as transaction:
            # Even an empty change makes a snapshot, since only that is checked for conflicts.
            update = transaction.update_snapshot(dict(summary or {}))
            with update.overwrite() if gone else update.merge_append() as snapshot:
                for file in self._files(table, None) if gone else ():
                    if from_iceberg(file.file_path) in gone:
                        snapshot.delete_data_file(file)
                for part in add:
                    snapshot.append_data_file(_data_file(part, table))
            if properties:
                transaction.set_properties(dict(properties))
        return snapshot.snapshot_id

    def errors(self) -> AbstractContextManager[None]:
        """Wrap any use of the catalog in this."""
        return catalog_errors(self.home, self._settings)

    def discard(self, part: Part) -> None:
        """Delete a file that was never committed, with the folder that it has to itself."""
        self.home.locate(part.uri.rpartition("/")[0]).delete()

    def _files(self, table: Table, snapshot_id: int | None) -> list[DataFile]:
        snapshot = table.current_snapshot() if snapshot_id is None else table.snapshot_by_id(snapshot_id)
        with self.errors():
            manifests = snapshot.manifests(table.io) if snapshot else []
            files = [entry.data_file for manifest in manifests for entry in manifest.fetch_manifest_entry(table.io)]
        if any(file.content != DataFileContent.DATA for file in files):
            raise LakemillError(
                f"Another program has deleted rows from {'.'.join(table.name())}, which only lakemill may write. "
                "Roll the table back to the snapshot before that."
            )
        return files

    def _create(self, name: str) -> Table:
        columns = enumerate(SCHEMAS[name], 1)
        schema = Schema(*(types.NestedField(n, column.name, _iceberg_type(column.type)) for n, column in columns))
        fields = [
            PartitionField(schema.find_field(column).field_id, field_id, IdentityTransform(), column)
            for field_id, column in enumerate(PARTITIONS[name], 1000)
        ]
        return self._catalog.create_table(
            (self.namespace, name),
            schema,
            location=to_iceberg(self.folder(name).uri),
            partition_spec=PartitionSpec(*fields),
            properties=_PROPERTIES | {_OWNER: self.home.pipeline.uri},
        )


def existing_table(home: Home, name: str) -> tuple[Tables, Table] | None:
    """For looking only: this makes no SQLite file where there is none."""
    settings = home.config.catalog
    if settings.type == "sqlite" and settings.uri is None and not os.path.exists(sqlite_file(home)):
        return None
    tables = Tables(home)
    table = tables.find(name)
    return (tables, table) if table else None


def retrying(attempt: Callable[[], T]) -> T:
    """Repeat `attempt`, which must load its table afresh, while it loses races to other writers."""
    for number in range(_ATTEMPTS):
        try:
            return attempt()
        except CONFLICTS as error:
            cause = error
            time.sleep(random.uniform(0, 0.05 * 1.5**number))
    raise LakemillError(f"A commit to the catalog lost to other writers {_ATTEMPTS} times ({cause}). Run it again.")


def _iceberg_type(kind: pa.DataType) -> types.IcebergType:
    if pa.types.is_timestamp(kind):
        return types.TimestamptzType()
    return {pa.int64(): types.LongType(), pa.bool_(): types.BooleanType()}.get(kind, types.StringType())


def _data_file(part: Part, table: Table) -> DataFile:
    lower, upper = ({_DOC_ID: bound.encode()} for bound in part.id_range) if part.id_range else ({}, {})
    file = DataFile.from_args(
        content=DataFileContent.DATA,
        file_path=to_iceberg(part.uri),
        file_format=FileFormat.PARQUET,
        partition=Record(*part.partition),
        record_count=part.rows,
        file_size_in_bytes=part.size,
        lower_bounds=lower,
        upper_bounds=upper,
    )
    file.spec_id = table.metadata.default_spec_id
    return file


def _part(file: DataFile) -> Part:
    lower, upper = (file.lower_bounds or {}).get(_DOC_ID), (file.upper_bounds or {}).get(_DOC_ID)
    return Part(
        from_iceberg(file.file_path),
        tuple(file.partition[index] for index in range(len(file.partition))),
        file.record_count,
        file.file_size_in_bytes,
        (lower.decode(), upper.decode()) if lower and upper else None,
    )
