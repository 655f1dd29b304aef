"""Asking `deltalake` which files a Delta table has at one version. Only the driver does: tasks just read Parquet."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.errors import UsageError
from lakemill.storage import Location
from lakemill.storage.hashing import digest
from lakemill_etl.ingestion.table_folders import TableFormat
from lakemill_etl.readers import delta_rows
from lakemill_etl.readers.delta_rows import DeltaFile, fields_to_read
from lakemill_etl.readers.rows import ParsedRow, ReadOptions
from lakemill_etl.tables.fileio import from_iceberg


class DeltaSnapshot:
    """A table at a version, by default its latest. Its files are named by their URIs."""

    def __init__(self, folder: Location, version: int | None = None) -> None:
        from deltalake import DeltaTable  # it is slow to import, and most lakes have no use for it

        self.folder = folder
        with self._errors(version):
            if folder.is_local:
                self._table = DeltaTable(Path(folder.uri).as_uri(), version)
            else:
                self._table = DeltaTable(folder.uri, version, _s3_options(folder))
        self.version = self._table.version()
        self._mapping = self._table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()

    def versions(self, options: ReadOptions) -> dict[str, str]:
        """Give each live file a version that changes when its rows may have.

        Its first word is shared by the files of one partition, as long as they are read in the same way.
        """
        columns = [_stored_as(field) for field in fields_to_read(self._schema, options)]
        reading = [self.folder.uri, self._table.metadata().id, columns, options.content_id]
        word = cache(lambda partition: digest([reading, partition])[:12])
        versions = {}
        for uri, action in self._actions.items():
            rows = digest([action["size_bytes"], action.get("deletion_vector")])[:12]
            versions[uri] = f"{word(str(action.get('partition')))} {rows}"
        return versions

    def file(self, uri: str) -> DeltaFile:
        action = self._actions[uri]
        if uri.startswith("/") != self.folder.is_local or not uri.startswith(("/", "s3://")):
            raise UsageError(f"The Delta table {self.folder} refers to {uri}, in another store. Make a deep clone.")
        partition = action.get("partition") or {}
        file = DeltaFile(self.folder.at(uri), action["size_bytes"], self._schema, self._mapping, partition)
        return replace(file, deleted=self._deleted[uri]) if action.get("deletion_vector") else file

    def rows(self, options: ReadOptions) -> Iterator[ParsedRow]:
        """Yield every live row, with its file's path in the table as its `member`."""
        for uri in self._actions:
            member = uri.removeprefix(f"{self.folder}/")
            yield from (row._replace(member=member) for row in delta_rows.read(self.file(uri), options))

    def has_same_rows_as(self, earlier: int) -> bool:
        """Whether every commit since an earlier version says that it changed no row, as compaction and vacuum do."""
        try:
            for version in range(self.version, earlier, -1):
                commit = (self.folder / TableFormat.delta / f"{version:020}.json").read_bytes()
                for action in map(json.loads, commit.splitlines()):
                    if (file := action.get("add") or action.get("remove")) and file.get("dataChange", True):
                        return False
        except (FileNotFoundError, ValueError):  # the log has been cleaned up
            return False
        return earlier <= self.version

    @cached_property
    def _schema(self) -> pa.Schema:
        with self._errors(self.version):
            return pa.schema(self._table.schema().to_arrow())

    @cached_property
    def _actions(self) -> dict[str, dict[str, Any]]:
        with self._errors(self.version):
            actions = pa.table(self._table.get_add_actions())
        wanted = [
            name for name in ("path", "size_bytes", "partition", "deletion_vector") if name in actions.column_names
        ]
        return {self._uri(action["path"]): action for action in actions.select(wanted).sort_by("path").to_pylist()}

    @cached_property
    def _deleted(self) -> dict[str, np.ndarray]:
        deleted = {}
        with self._errors(self.version):
            for batch in map(pa.record_batch, self._table.deletion_vectors()):
                for url, keep in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
                    deleted[self._uri(url)] = pc.indices_nonzero(pc.invert(keep.values)).to_numpy() + 1
        return deleted

    def _uri(self, url: str) -> str:
        """Turn a path in the log, which is a URL and may be relative, into a location's URI."""
        path = unquote(url).removeprefix(unquote(self._table.table_uri).rstrip("/") + "/")
        is_elsewhere = path == unquote(url) and urlsplit(url).scheme and ":/" in url
        return from_iceberg(path) if is_elsewhere else (self.folder / path).uri

    @contextmanager
    def _errors(self, version: int | None) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # deltalake raises many kinds, and a panic in its Rust is no Exception
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            cause = " ".join(str(error).split())[:300]
            remedy = "Mend it" if version is None else "If that version has expired, start a new run. Otherwise mend it"
            raise UsageError(
                f"Cannot read {'the' if version is None else f'version {version} of the'} Delta table {self.folder}: "
                f"{cause}. {remedy}, or name the folder under the source's exclude."
            ) from None


def _stored_as(field: pa.Field) -> list[Any]:
    """Describe a column as far as it decides what is read. A comment on it does not."""
    physical = (field.metadata or {}).get(b"delta.columnMapping.physicalName", b"").decode()
    inner = [_stored_as(field.type.field(index)) for index in range(field.type.num_fields)]
    return [field.name, physical, inner or str(field.type)]


def _s3_options(folder: Any) -> dict[str, str]:
    """Hand deltalake the endpoint and the credentials that boto3 finds, so that it reaches what the listing did."""
    import boto3

    session = boto3.Session(region_name=folder.region)
    client = session.client("s3", endpoint_url=folder.endpoint_url)
    reply = client.head_bucket(Bucket=urlsplit(folder.uri).netloc)
    credentials = session.get_credentials().get_frozen_credentials()
    is_aws = urlsplit(client.meta.endpoint_url).netloc.endswith(".amazonaws.com") and not folder.endpoint_url
    options = {
        "aws_access_key_id": credentials.access_key,
        "aws_secret_access_key": credentials.secret_key,
        "aws_session_token": credentials.token,
        "aws_region": reply.get("BucketRegion") or client.meta.region_name,  # deltalake follows no redirect
        "aws_endpoint_url": None if is_aws else client.meta.endpoint_url,
        "aws_allow_http": str(client.meta.endpoint_url.startswith("http:")).lower(),
    }
    return {name: value for name, value in options.items() if value}
