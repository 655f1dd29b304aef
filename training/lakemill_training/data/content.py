"""Content ids of large files, remembered so that an unchanged file is read only once."""

import os

from lakemill.errors import LakemillError
from lakemill.hashing import digest, file_digest
from lakemill.home import Home
from lakemill.indexed.samples import StoredShard
from lakemill.storage import Location

_WORTH_REMEMBERING = 32 << 20


def stored_digest(home: Home, file: Location) -> str:
    info = next((info for info in file.walk() if info.uri == file.uri), None)
    if info is None or info.size < _WORTH_REMEMBERING:
        return file_digest(file.fetch())
    # A copy can keep the size and the modification time, but not the change time.
    stamp = [info.uri, info.version, os.stat(file.uri).st_ctime_ns if file.is_local else None]
    memo = home.pipeline / "digests" / digest(stamp)
    if not memo.exists():
        memo.write_bytes(file_digest(file.fetch()).encode())
    return memo.read_bytes().decode()


def shard_id(home: Home, prefix: str) -> str:
    return digest([stored_digest(home, home.locate(f"{prefix}.{suffix}")) for suffix in ("bin", "idx")])


def open_verified(home: Home, prefix: str, content_id: str, remedy: str) -> StoredShard:
    shard = StoredShard(prefix, home.locate)
    if shard_id(home, prefix) != content_id:
        raise LakemillError(f"The shard {prefix} has changed since it was recorded. {remedy}")
    return shard
