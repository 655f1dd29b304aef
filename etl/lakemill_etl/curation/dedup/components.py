"""Connected components of the near-duplicate graph, in Spark. A node is the first 64 bits of a doc_id.

An edge goes to the buckets of both its ends. In a round, each bucket joins all the nodes that it can connect to the
lowest of them. The rounds end when every component is a star, or when all the edges fit in one bucket.
"""

from functools import partial

import numpy as np
import pyarrow as pa

from lakemill_etl.curation import rules
from lakemill_etl.spark.jobs import Addressed, Blocks, Buckets

BUCKET_EDGES = 1 << 21


def labelled(title: str, bands: Buckets, count: int) -> "Blocks | None":
    """Give each `node` that shares a band's `key` its component's `label`, sent to `count` ranges of doc_id."""
    edges = Buckets(bands.rescatter(partial(_link, bands.count)), bands.count)
    while True:
        sizes, stars = zip(*edges.reduce(title, partial(_survey, edges.count)), strict=True)
        if not sum(sizes):
            return None
        if all(stars) or edges.count == 1:
            return edges.rescatter(partial(_label, count))
        buckets, title = sum(sizes) // BUCKET_EDGES + 1, "Joining near-duplicates"
        edges = Buckets(edges.rescatter(partial(_contract, buckets)), buckets)


def lowest_connected(high: np.ndarray, low: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes of these edges, and for each the lowest node that they connect it to."""
    nodes, ends = np.unique(np.concatenate([high, low]), return_inverse=True)
    parent, ends = np.arange(len(nodes)), ends.reshape(2, -1)
    while (ends := ends[:, ends[0] != ends[1]]).size:
        np.minimum.at(parent, ends.max(axis=0), ends.min(axis=0))
        while not np.array_equal(above := parent[parent], parent):
            parent = above
        ends = parent[ends]
    return nodes, nodes[parent]


def _link(count: int, tables: list[pa.Table]) -> Addressed:
    """Make edges from the nodes that share a key to one of them, so that n such nodes cost n edges and not n²."""
    keys, nodes = _columns(tables, "key", "node")
    order = np.argsort(keys)
    keys, nodes = keys[order], nodes[order]
    if len(shared := np.flatnonzero(keys[1:] == keys[:-1])):
        yield from _addressed(*lowest_connected(nodes[shared], nodes[shared + 1]), count)


def _contract(count: int, tables: list[pa.Table]) -> Addressed:
    return _addressed(*lowest_connected(*_columns(tables, "high", "low")), count)


def _label(count: int, tables: list[pa.Table]) -> Addressed:
    nodes, labels = lowest_connected(*_columns(tables, "high", "low"))
    return rules.grouped(pa.table({"node": nodes, "label": labels}), rules.range_of(nodes, count))


def _survey(count: int, bucket: int, tables: list[pa.Table]) -> tuple[int, bool]:
    """Count a bucket's edges, and say whether they form stars: each of its nodes is a centre, or has one centre."""
    high, low = _columns(tables, "high", "low")
    mine = rules.range_of(high, count) == bucket
    order = np.argsort(high[mine])
    tips, centres = high[mine][order], low[mine][order]
    forked = (tips[1:] == tips[:-1]) & (centres[1:] != centres[:-1])
    return len(high), not forked.any() and not np.isin(tips, low).any()


def _addressed(high: np.ndarray, low: np.ndarray, count: int) -> Addressed:
    edges = pa.table({"high": high, "low": low})
    here, there, real = rules.range_of(high, count), rules.range_of(low, count), high != low
    for chosen, buckets in ((real, here), (real & (here != there), there)):
        yield from rules.grouped(edges.filter(chosen), buckets[chosen])


def _columns(tables: list[pa.Table], *names: str) -> list[np.ndarray]:
    return [np.concatenate([np.zeros(0, np.uint64), *(table[name].to_numpy() for table in tables)]) for name in names]
