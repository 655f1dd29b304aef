"""Curation's decisions, as pure functions from Arrow to Arrow.

Rows carry a `reason`, which is null until a rule drops them.
"""

import binascii
import hashlib
import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BANDS = 16  # how many bands a MinHash signature is cut into
FIRST_SEEN = ("generation", "source", "input", "position")
DUPLICATES = ("exact_duplicate", "near_duplicate")
BLOCKED, LOW_QUALITY, ONLY_BOILERPLATE = "blocked_url", "low_quality", "only_boilerplate"
ON_REQUEST = ("excluded", "replaced", "deleted", "tombstone")  # someone asked for these rows to go


def id_bytes(doc_ids: pa.ChunkedArray | pa.Array) -> bytes:
    """Pack doc_ids back to back, 16 bytes each."""
    chunks = doc_ids.chunks if isinstance(doc_ids, pa.ChunkedArray) else [doc_ids]
    fixed = (chunk.cast(pa.binary(32)) for chunk in chunks if len(chunk))
    return b"".join(binascii.unhexlify(ids.buffers()[1].slice(32 * ids.offset, 32 * len(ids))) for ids in fixed)


def id_words(doc_ids: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """Read each doc_id as four 32-bit words: [documents, 4]."""
    return np.frombuffer(id_bytes(doc_ids), ">u4").reshape(-1, 4).astype(np.uint64)


def with_metadata_id(rows: pa.Table) -> pa.Table:
    """Put a hash in place of the rows' metadata, which is enough to tell whether a curated row is still right."""
    distinct = pc.unique(rows["metadata"]).drop_null()
    hashes = [hashlib.sha256(value).hexdigest()[:16] for value in distinct.cast(pa.large_binary()).to_pylist()]
    ids = pa.array(hashes, pa.string()).take(pc.index_in(rows["metadata"], distinct)).fill_null("")
    return rows.drop_columns("metadata").append_column("metadata_id", ids)


def nodes_of(doc_ids: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """Take the first 64 bits of each doc_id, which are its node in the graph of near-duplicates."""
    words = id_words(doc_ids)
    return words[:, 0] << np.uint64(32) | words[:, 1]


def range_of(hashes: np.ndarray, count: int) -> np.ndarray:
    """Say which of `count` equal ranges each 64-bit hash is in."""
    return (hashes >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)


def grouped(rows: pa.Table, buckets: np.ndarray) -> Iterator[tuple[int, pa.Table]]:
    sizes = np.bincount(buckets.astype(np.int64))
    order = np.argsort(buckets.astype(np.min_scalar_type(len(sizes))), kind="stable")  # narrow keys sort by radix
    numbers = np.flatnonzero(sizes)
    for number, members in zip(numbers, np.split(order, np.cumsum(sizes[numbers])), strict=False):
        yield int(number), rows if len(members) == len(rows) else rows.take(members)


def by_doc_id(rows: pa.Table, count: int) -> Iterator[tuple[int, pa.Table]]:
    """Group rows by range of doc_id, so that bucket after bucket is one sorted order however many there are."""
    return grouped(rows, range_of(nodes_of(rows["doc_id"]), count))


def by_update_key(rows: pa.Table, count: int) -> Iterator[tuple[int, pa.Table]]:
    keys = pc.coalesce(rows["update_key"], rows["origin"]).cast(pa.binary()).to_pylist()
    return grouped(rows, np.array([zlib.crc32(key) % count for key in keys]))


def drop_replaced(rows: pa.Table) -> pa.Table:
    """Keep each key's last message, unless it is a tombstone. All of a key's messages must be in `rows`.

    Within a partition the last is the one with the highest offset; among partitions, the one with the latest time.
    """
    rows = rows.sort_by([(name, "ascending") for name in ("source", "update_key", "input", "position")])
    keyed = rows["update_key"].is_valid().to_numpy()
    key = np.cumsum(~(_repeats(rows, "source", "update_key") & keyed))
    last_in_partition = ~np.roll(_repeats(rows, "source", "update_key", "input") & keyed, -1)
    time = rows["timestamp"].cast(pa.int64()).fill_null(0).to_numpy()
    order = np.lexsort((time, last_in_partition, key))
    winner = order[np.searchsorted(key[order], key, side="right") - 1]
    replaced, deleted = winner != np.arange(len(rows)), rows["tombstone"].to_numpy()[winner]
    return drop(drop(rows, replaced & deleted, "deleted"), replaced, "replaced")


def drop_excluded(rows: pa.Table, names: list[str]) -> pa.Table:
    """Drop the rows with one of these doc_ids or keys, and the other rows with their text."""
    if not names:
        return rows
    wanted = pa.array(names, pa.string())
    named = pc.or_(pc.is_in(rows["doc_id"], wanted), pc.is_in(rows["key"], wanted))
    named = pc.or_(pc.and_(named, rows["reason"].is_null()), pc.equal(rows["reason"], "excluded").fill_null(False))
    return drop(rows, pc.is_in(rows["doc_id"], rows["doc_id"].filter(named).combine_chunks()).to_numpy(), "excluded")


def drop_judged(rows: pa.Table) -> pa.Table:
    """Carry out the filters' verdicts."""
    return _with_reasons(rows, rows["verdict"])


def drop_copies(rows: pa.Table) -> pa.Table:
    """Of the rows with one doc_id that no other rule has dropped, keep the one seen first."""
    live, gone = partition(rows)
    live = in_order(live)
    return pa.concat_tables([drop(live, _repeats(live, "doc_id"), "exact_duplicate"), gone])


def first_of_clusters(members: pa.Table) -> pa.Table:
    """Give each doc_id its `winner`, the first seen of the rows with its `label`, and that `cluster`'s size."""
    members = members.sort_by([(name, "ascending") for name in ("label", *FIRST_SEEN, "doc_id")])
    starts = np.flatnonzero(~_repeats(members, "label"))
    sizes = np.diff(starts, append=len(members))
    winners = members["doc_id"].take(np.repeat(starts, sizes))
    found = pa.table({"doc_id": members["doc_id"], "winner": winners, "cluster": np.repeat(sizes, sizes)})
    return found.group_by(found.column_names, use_threads=False).aggregate([])


def having(column: str, tables: list[pa.Table]) -> pa.Table | None:
    """Join the tables that have this column. A bucket holds several kinds, which their columns tell apart."""
    chosen = [table for table in tables if column in table.column_names]
    return pa.concat_tables(chosen).combine_chunks() if chosen else None


def drop(rows: pa.Table, where: np.ndarray, reason: str) -> pa.Table:
    """Give a reason to the rows that have none yet."""
    return _with_reasons(rows, pc.if_else(pa.array(where), reason, None)) if where.any() else rows


def partition(rows: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Separate the rows that stay from the rows that are dropped."""
    live = rows["reason"].is_null()
    gone = rows.filter(pc.invert(live))
    return rows.filter(live) if len(gone) else rows, gone


def in_order(rows: pa.Table) -> pa.Table:
    return rows.sort_by([(name, "ascending") for name in ("doc_id", *FIRST_SEEN)])


def _with_reasons(rows: pa.Table, reasons: pa.ChunkedArray | pa.Array) -> pa.Table:
    return rows.set_column(rows.schema.get_field_index("reason"), "reason", pc.coalesce(rows["reason"], reasons))


def _repeats(rows: pa.Table, *columns: str) -> np.ndarray:
    """Whether each row equals the one before it in these columns."""
    same = np.arange(len(rows)) > 0
    for name in columns if len(rows) > 1 else ():
        same[1:] &= pc.equal(rows[name][1:], rows[name][:-1]).fill_null(False).to_numpy()
    return same
