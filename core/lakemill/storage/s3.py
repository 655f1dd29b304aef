"""Locations in S3, through boto3 and its usual credentials."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Self

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config as ClientConfig
from botocore.exceptions import BotoCoreError, ClientError

from lakemill.errors import LakemillError
from lakemill.hashing import digest
from lakemill.storage.location import FileInfo, Location

_ABSENT = {"404", "NoSuchKey"}
_LOST_RACE = {"PreconditionFailed", "ConditionalRequestConflict"}
_READ_BYTES = 4 << 20
_CONNECTIONS = 8


@cache
def _client(endpoint_url: str | None, region: str | None, _process: int) -> Any:
    """One client a process: its connections must not cross a fork."""
    config = ClientConfig(connect_timeout=10, retries={"mode": "standard", "max_attempts": 4})
    return boto3.Session().client("s3", endpoint_url=endpoint_url, region_name=region, config=config)


@dataclass(frozen=True)
class S3Location(Location):
    endpoint_url: str | None = None
    region: str | None = None

    @property
    def _bucket(self) -> str:
        return self.uri.removeprefix("s3://").partition("/")[0]

    @property
    def _key(self) -> str:
        return self.uri.removeprefix("s3://").partition("/")[2]

    @property
    def _prefix(self) -> str:
        return f"{self._key}/" if self._key else ""

    @contextmanager
    def _s3(self) -> Iterator[Any]:
        try:
            yield _client(self.endpoint_url, self.region, os.getpid())
        except (ClientError, BotoCoreError, Boto3Error) as error:
            if isinstance(error, ClientError) and error.response["Error"]["Code"] in _ABSENT:
                raise FileNotFoundError(2, "No such object", self.uri) from None
            if isinstance(error, ClientError) and error.response["Error"]["Code"] in _LOST_RACE:
                raise LakemillError(f"{self.uri} was replaced while it was being read. Run again.") from None
            raise LakemillError(
                f"Cannot use {self.uri}: {error}. Check the bucket, the AWS credentials and s3.endpoint_url."
            ) from error

    def _at(self, uri: str) -> Self:
        return type(self)(uri, self.endpoint_url, self.region)

    def _info(self) -> FileInfo | None:
        if not self._key:
            return None
        try:
            with self._s3() as s3:
                head = s3.head_object(Bucket=self._bucket, Key=self._key)
        except FileNotFoundError:
            return None
        return FileInfo(self.uri, head["ContentLength"], head["LastModified"].timestamp(), head["ETag"].strip('"'))

    def _pages(self, **options: str) -> Iterator[dict[str, Any]]:
        with self._s3() as s3:
            yield from s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._prefix, **options)

    def exists(self) -> bool:
        return next(self.walk(), None) is not None

    def open(self) -> BinaryIO:
        info = self._info()
        if info is None:
            raise FileNotFoundError(2, "No such object", self.uri)
        return io.BufferedReader(_RangeReader(self, info), _READ_BYTES)

    def read_range(self, start: int, stop: int, version: str) -> bytes:
        with self._s3() as s3:
            span = f"bytes={start}-{stop - 1}"
            return s3.get_object(Bucket=self._bucket, Key=self._key, Range=span, IfMatch=f'"{version}"')["Body"].read()

    def read_bytes(self) -> bytes:
        with self._s3() as s3:
            return s3.get_object(Bucket=self._bucket, Key=self._key)["Body"].read()

    def write_bytes(self, data: bytes) -> None:
        with self._s3() as s3:
            s3.put_object(Bucket=self._bucket, Key=self._key, Body=data)

    def swap(self, expected: bytes | None, data: bytes) -> bool:
        with self._s3() as s3:
            try:
                condition = {"IfNoneMatch": "*"}
                if expected is not None:
                    current = s3.get_object(Bucket=self._bucket, Key=self._key)
                    if current["Body"].read() != expected:
                        return False
                    condition = {"IfMatch": current["ETag"]}
                s3.put_object(Bucket=self._bucket, Key=self._key, Body=data, **condition)
            except ClientError as error:
                if error.response["Error"]["Code"] not in _LOST_RACE | _ABSENT:
                    raise
                # If the answer to a first attempt was lost, boto3's retry lost the race to that very write.
                retried = error.response["ResponseMetadata"].get("RetryAttempts", 0) > 0
                return retried and self.exists() and self.read_bytes() == data
        return True

    def children(self) -> list[Self]:
        keys = set()
        for page in self._pages(Delimiter="/"):
            keys |= {item["Key"] for item in page.get("Contents", [])}
            keys |= {item["Prefix"] for item in page.get("CommonPrefixes", [])}
        names = {key.removeprefix(self._prefix).rstrip("/") for key in keys}
        return [self / name for name in sorted(names) if name and not name.startswith(".")]

    def walk(self) -> Iterator[FileInfo]:
        if info := self._info():
            yield info
        for page in self._pages():
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):  # consoles make such objects to show empty folders
                    uri = f"s3://{self._bucket}/{item['Key']}"
                    yield FileInfo(uri, item["Size"], item["LastModified"].timestamp(), item["ETag"].strip('"'))

    def delete(self) -> None:
        def remove(key: str) -> None:
            with self._s3() as s3:  # not delete_objects, whose checksum many S3-compatible stores refuse
                s3.delete_object(Bucket=self._bucket, Key=key)

        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(remove, [self._at(info.uri)._key for info in self.walk()]))

    def delete_old_versions(self) -> int:
        """In a versioned bucket, delete the noncurrent versions and delete markers at or below this location."""
        versions, markers = [], []
        with self._s3() as s3:
            for page in s3.get_paginator("list_object_versions").paginate(Bucket=self._bucket, Prefix=self._key):
                versions += [item for item in page.get("Versions", []) if not item["IsLatest"]]
                markers += page.get("DeleteMarkers", [])
            # Markers go last: without its marker, a deleted object's newest version would be current again.
            old = [item for item in versions + markers if f"{item['Key']}/".startswith(self._prefix)]
            for item in old:
                s3.delete_object(Bucket=self._bucket, Key=item["Key"], VersionId=item["VersionId"])
        return len(old)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="lakemill-") as scratch:
            yield Path(scratch)
            for path in sorted(Path(scratch).rglob("*")):
                if path.is_file():
                    with self._s3() as s3:
                        s3.upload_file(str(path), self._bucket, self._prefix + path.relative_to(scratch).as_posix())

    def fetch(self) -> Path:
        files = list(self.walk())
        if not files:
            raise FileNotFoundError(2, "No such object", self.uri)
        root = self._cached / f"copy-{digest([(info.uri, info.version) for info in files])}" / self.name
        for info in files:
            path = Path(os.path.normpath(f"{root}/{info.uri.removeprefix(self.uri)}"))
            whole = path.is_file() and path.stat().st_size == info.size
            if path.is_relative_to(root) and not whole:  # a key may hold ".."
                path.parent.mkdir(parents=True, exist_ok=True)
                with self._s3() as s3:  # boto3 downloads under another name and then renames
                    s3.download_file(self._bucket, self._at(info.uri)._key, str(path))
        return root

    def forget_fetched(self) -> None:
        """Remove this machine's copies of everything at or below this location."""
        copies, above = [self._cached], self
        while above._key:  # a copy of a folder above may hold it too
            above = self._at(above.uri.rpartition("/")[0])
            inside = above.name + self.uri.removeprefix(above.uri)
            copies += [copy for copy in above._cached.glob("copy-*") if os.path.lexists(copy / inside)]
        for copy in filter(Path.exists, copies):
            shutil.rmtree(copy)

    @property
    def _cached(self) -> Path:
        """Holds the copies of this location and of those below it. Its names are hashes, since a key may hold ".."."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lakemill" / "s3"
        return cache.joinpath(*(digest(name)[:12] for name in self.uri.removeprefix("s3://").rstrip("/").split("/")))


class _RangeReader(io.RawIOBase):
    """Reads one version of an object, and fails rather than mix two."""

    def __init__(self, location: S3Location, info: FileInfo) -> None:
        self._location, self._info, self._position = location, info, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._info.size}[whence]
        return self._position

    def readall(self) -> bytes:
        return self._take(self._info.size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, count: int) -> bytes:
        stop = min(self._position + count, self._info.size)
        data = self._location.read_range(self._position, stop, self._info.version) if stop > self._position else b""
        self._position += len(data)
        return data
