"""Curation's decisions, as pure functions from Arrow to Arrow.

Rows carry a `reason`, which is null until a rule drops them.
"""

import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_FIRST_SEEN = [(name, "ascending") for name in ("doc_id", "generation", "source", "input", "position")]


def id_words(doc_ids: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """Each doc_id as four 32-bit words: [documents, 4]."""
    return np.frombuffer(bytes.fromhex("".join(doc_ids.to_pylist())), ">u4").reshape(-1, 4).astype(np.uint64)


def by_doc_id(rows: pa.Table, count: int) -> Iterator[tuple[int, pa.Table]]:
    """Buckets are ranges of doc_id, so bucket after bucket is one sorted order, however many there are."""
    return _grouped(rows, id_words(rows["doc_id"])[:, 0] * np.uint64(count) >> np.uint64(32))


def by_update_key(rows: pa.Table, count: int) -> Iterator[tuple[int, pa.Table]]:
    keys = pc.coalesce(rows["update_key"], rows["origin"]).cast(pa.binary()).to_pylist()
    return _grouped(rows, np.array([zlib.crc32(key) % count for key in keys]))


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


def drop_copies(rows: pa.Table) -> pa.Table:
    """Of the rows with one doc_id that no other rule has dropped, keep the one seen first."""
    live, gone = partition(rows)
    live = in_order(live)
    return pa.concat_tables([drop(live, _repeats(live, "doc_id"), "exact_duplicate"), gone])


def drop(rows: pa.Table, where: np.ndarray, reason: str) -> pa.Table:
    """Give a reason to the rows that have none yet. Their text goes, so that a million copies cost little to move."""
    if not where.any():
        return rows
    mask = pa.array(where)
    reasons = pc.coalesce(rows["reason"], pc.if_else(mask, reason, None))
    rows = rows.set_column(rows.schema.get_field_index("reason"), "reason", reasons)
    texts = pc.if_else(mask, pa.scalar("", rows["text"].type), rows["text"])
    return rows.set_column(rows.schema.get_field_index("text"), "text", texts)


def partition(rows: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The rows that stay, and the rows that are dropped."""
    live = rows["reason"].is_null()
    gone = rows.filter(pc.invert(live))
    return rows.filter(live) if len(gone) else rows, gone


def in_order(rows: pa.Table) -> pa.Table:
    return rows.sort_by(_FIRST_SEEN)


def _repeats(rows: pa.Table, *columns: str) -> np.ndarray:
    """Whether each row equals the one before it in these columns."""
    same = np.arange(len(rows)) > 0
    for name in columns if len(rows) > 1 else ():
        same[1:] &= pc.equal(rows[name][1:], rows[name][:-1]).fill_null(False).to_numpy()
    return same


def _grouped(rows: pa.Table, buckets: np.ndarray) -> Iterator[tuple[int, pa.Table]]:
    order = np.argsort(buckets, kind="stable")
    numbers, starts = np.unique(buckets[order], return_index=True)
    for number, members in zip(numbers, np.split(order, starts[1:]), strict=False):
        yield int(number), rows if len(members) == len(rows) else rows.take(members)
