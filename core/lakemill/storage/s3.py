"""Locations in S3, through boto3 and its usual credentials."""

import io
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Self

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config as ClientConfig
from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError

from lakemill.errors import LakemillError
from lakemill.storage import fencing
from lakemill.storage.hashing import digest
from lakemill.storage.location import FileInfo, Location

_ABSENT = {"404", "NoSuchKey"}
_UNDECIDED = "ConditionalRequestConflict"  # another write is under way, which may be our own first attempt
_LOST_RACE = {"PreconditionFailed", _UNDECIDED}
_PAUSES = (0.0, 0.1, 0.5, 1.0, 2.0, 0.0)  # one for each try: the seconds to wait if it fails
_READ_BYTES = 4 << 20
_CONNECTIONS = 8


@cache
def _client(endpoint_url: str | None, region: str | None, _process: int) -> Any:
    """Make one S3 client for each process, since its connections must not cross a fork."""
    config = ClientConfig(connect_timeout=10, retries={"mode": "standard", "max_attempts": 4})
    return boto3.Session().client("s3", endpoint_url=endpoint_url, region_name=region, config=config)


def _new_mark() -> dict[str, str]:
    """Make object metadata by which a write can be recognised later, if its reply does not arrive."""
    return {"lakemill-write": uuid.uuid4().hex}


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
        return self._get(Range=f"bytes={start}-{stop - 1}", IfMatch=f'"{version}"')[0]

    def read_bytes(self) -> bytes:
        return self._get()[0]

    def _get(self, **options: str) -> tuple[bytes, str]:
        """Return the content and its ETag, asking again if the body breaks off, which boto3 does not."""
        with self._s3() as s3:
            for pause in _PAUSES:
                response = s3.get_object(Bucket=self._bucket, Key=self._key, **options)
                try:
                    with closing(response["Body"]) as body:
                        return body.read(), response["ETag"]
                except (BotoCoreError, HTTPError, OSError):
                    time.sleep(pause)
        raise LakemillError(
            f"The connection broke {len(_PAUSES)} times while reading {self.uri}. Check the network, and run again."
        )

    def write_bytes(self, data: bytes) -> None:
        if fencing.held():
            fencing.overwrite(self, data)
            return
        with self._s3() as s3:
            s3.put_object(Bucket=self._bucket, Key=self._key, Body=data)

    def swap(self, expected: bytes | None, data: bytes) -> bool:
        condition = {"IfNoneMatch": "*"}
        if expected is not None:
            try:
                current, etag = self._get()
            except FileNotFoundError:
                return False
            if current != expected:
                return False
            condition = {"IfMatch": etag}
        mark = _new_mark()
        with self._s3() as s3:
            for pause in _PAUSES:
                fencing.check()
                try:
                    s3.put_object(Bucket=self._bucket, Key=self._key, Body=data, Metadata=mark, **condition)
                    return True
                except (ClientError, BotoCoreError) as error:
                    code = error.response["Error"]["Code"] if isinstance(error, ClientError) else None
                    # If the reply to a first attempt was lost, boto3's retry lost the race to that very write.
                    if self._bears(mark):
                        return True
                    if code not in _LOST_RACE | _ABSENT:
                        raise
                    if code != _UNDECIDED:
                        return False
                time.sleep(pause)
        return False

    def _bears(self, mark: dict[str, str]) -> bool:
        """Tell whether the object is that of one particular write. Its content cannot: a rival's may be the same."""
        try:
            with self._s3() as s3:
                stored = s3.head_object(Bucket=self._bucket, Key=self._key)["Metadata"]
        except FileNotFoundError:
            return False
        return mark.items() <= {name.lower(): value for name, value in stored.items()}.items()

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
        claims = fencing.held()

        def remove(key: str) -> None:
            for claim in claims:
                claim.check()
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
                    (self / path.relative_to(scratch).as_posix())._upload(path)

    def _upload(self, path: Path) -> None:
        fencing.check()
        mark = _new_mark()
        try:
            with self._s3() as s3:
                s3.upload_file(str(path), self._bucket, self._key, {"Metadata": mark})
        except LakemillError:
            # If the reply to a multipart upload's completion was lost, the retry finds no such upload.
            if not self._bears(mark):
                raise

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
        """The local folder for copies of this location. Its path is made of hashes, since a key may hold ".."."""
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
