"""Content ids of large files, remembered so that an unchanged file is read only once."""

import os
from collections.abc import Callable

from lakemill.errors import LakemillError
from lakemill.indexed.format import MASK
from lakemill.indexed.samples import StoredShard
from lakemill.storage import Location
from lakemill.storage.artifacts import Shard
from lakemill.storage.hashing import digest, file_digest
from lakemill.storage.home import Home

_WORTH_REMEMBERING = 32 << 20


def remembered(home: Home, places: list[Location], compute: Callable[[], str]) -> str:
    """Cache what `compute` makes of the files at `places`, for as long as they are untouched."""
    # A copy can keep a file's size and modification time, but not its change time.
    files = [(info, place.is_local and os.stat(info.uri).st_ctime_ns) for place in places for info in place.walk()]
    if sum(info.size for info, _ in files) < _WORTH_REMEMBERING:
        return compute()
    memo = home.pipeline / "digests" / digest([[info.uri, info.version, changed] for info, changed in files])
    if not memo.exists():
        memo.write_bytes(compute().encode())
    return memo.read_bytes().decode()


def shard_id(home: Home, prefix: str, check: Callable[[], None] = lambda: None) -> str:
    """Compute a shard's content id, or recall it. `check` runs first, whenever the files have to be read."""
    files = [home.locate(f"{prefix}.{suffix}") for suffix in ("bin", "idx")]

    def compute() -> str:
        check()
        return digest([file_digest(file.fetch()) for file in files])

    return remembered(home, files, compute)


def open_verified(home: Home, prefix: str, content_id: str, remedy: str) -> StoredShard:
    shard = StoredShard(prefix, home.locate)
    if shard_id(home, prefix) != content_id:
        raise LakemillError(f"The shard {prefix} has changed since it was recorded. {remedy}")
    return shard


def verify_mask(home: Home, shard: Shard) -> None:
    file = home.locate(shard.prefix + MASK)
    if not file.exists() or remembered(home, [file], lambda: file_digest(file.fetch())) != shard.mask_id:
        raise LakemillError(f"{file} is missing, or has changed. Build it again with --force tokenize.")
