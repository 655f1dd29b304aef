"""Bringing a job's shards to a node's own disk, once, before its ranks start."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from lakemill.errors import LakemillError
from lakemill.indexed.format import MASK
from lakemill.indexed.plan import Part
from lakemill.storage.hashing import digest, file_digest
from lakemill_training.engine.job import Job

_AT_ONCE = 4


def prefetch_inputs(job: Job) -> int:
    """Fetch and verify the job's files into the cache that the ranks read. Returns the shards' size in bytes."""
    streams = [*job.data.streams, *filter(None, [job.data.validation, job.data.validation_chat])]
    parts = [part for stream in streams for part in stream.parts]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        size = sum(pool.map(lambda part: _prefetch_shard(job, part), {part.prefix: part for part in parts}.values()))
    for part in parts:
        if part.selection:
            path = _fetch(job, part.selection)
            if hashlib.sha256(np.load(path).data).hexdigest()[:32] != part.selection_id:
                raise _differs(job, part.selection, [path], "Run again.")
    if job.origin and not (job.resume or job.branch):
        job.origin.fetch(job.locate)
    return size


def _prefetch_shard(job: Job, part: Part) -> int:
    paths = [_fetch(job, f"{part.prefix}.{suffix}") for suffix in ("bin", "idx")]
    masks = [_fetch(job, part.prefix + MASK)] if part.mask_id else []
    is_whole = digest([file_digest(path) for path in paths]) == part.content_id
    if not is_whole or any(file_digest(path) != part.mask_id for path in masks):
        raise _differs(job, part.prefix, paths + masks, "If that happens again, build it anew with --force tokenize.")
    return sum(path.stat().st_size for path in paths)


def _fetch(job: Job, uri: str) -> Path:
    try:
        return job.locate(uri).fetch()
    except FileNotFoundError:
        raise LakemillError(f"{uri} is gone. Start a new run.") from None


def _differs(job: Job, uri: str, copies: list[Path], remedy: str) -> LakemillError:
    if not job.locate(uri).is_local:
        for copy in copies:
            copy.unlink()
    return LakemillError(f"This node's copy of {uri} does not match its checksum. {remedy}")
