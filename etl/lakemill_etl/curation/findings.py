"""What a curation found, for its messages and the data report. None of it is text, and none grows with the corpus."""

from collections import Counter
from collections.abc import Iterable
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.storage import Location
from lakemill.storage.artifacts import Record

Key = TypeVar("Key", int, str)

_EXAMPLES, _CLUSTERS = 3, 10


class ExampleRow(Record):
    doc_id: str
    origin: str
    source: str
    file: str  # the file of `raw` that held its text
    duplicate_of: str | None = None


class Drops(Record):
    source: str
    reason: str
    rows: int
    examples: list[ExampleRow]  # those with the lowest doc_id, which is a fair draw


class DuplicateCluster(Record):
    rows: int
    kept: ExampleRow


class Findings(Record):
    drops: list[Drops] = []
    clusters: list[DuplicateCluster] = []  # the largest
    # Histograms: bin n counts the values from 2^n up to twice that.
    cluster_sizes: dict[int, int] = {}
    kept_bytes: dict[int, int] = {}
    dropped_bytes: dict[int, int] = {}

    @classmethod
    def of(cls, kept: pa.Table, dropped: pa.Table, raw: list[Location]) -> Self:
        """Summarise one bucket's rows. They are in order of doc_id, and the kept ones have their `cluster` size."""
        drops = []
        numbered = dropped.select(["source", "reason"]).append_column("index", pa.array(np.arange(len(dropped))))
        groups = numbered.group_by(["source", "reason"], use_threads=False).aggregate([("index", "list")])
        for source, reason, rows in zip(groups["source"], groups["reason"], groups["index_list"], strict=True):
            ids = dropped["doc_id"].take(rows.values).combine_chunks()
            examples = _examples(dropped.take(rows.values.take(pc.index_in(ids.unique()[:_EXAMPLES], ids))), raw)
            drops.append(Drops(source=source.as_py(), reason=reason.as_py(), rows=len(rows), examples=examples))
        clustered = kept.filter(pc.greater(kept["cluster"], 1))
        largest = clustered.take(np.argsort(-clustered["cluster"].to_numpy(), kind="stable")[:_CLUSTERS])
        return cls(
            drops=drops,
            clusters=[
                DuplicateCluster(rows=rows, kept=example)
                for rows, example in zip(largest["cluster"].to_pylist(), _examples(largest, raw), strict=True)
            ],
            cluster_sizes=histogram(clustered["cluster"].to_numpy()),
            kept_bytes=histogram(kept["size"].to_numpy()),
            dropped_bytes=histogram(dropped["size"].to_numpy()),
        )

    @classmethod
    def merged(cls, buckets: list[Self]) -> Self:
        """Combine the findings of all buckets, which are given in order."""
        drops: dict[tuple[str, str], Drops] = {}
        for found in (found for bucket in buckets for found in bucket.drops):
            if before := drops.get(key := (found.source, found.reason)):
                more = {"rows": before.rows + found.rows, "examples": (before.examples + found.examples)[:_EXAMPLES]}
                found = found.model_copy(update=more)
            drops[key] = found
        clusters = [cluster for bucket in buckets for cluster in bucket.clusters]
        return cls(
            drops=[drops[key] for key in sorted(drops)],
            clusters=sorted(clusters, key=lambda cluster: -cluster.rows)[:_CLUSTERS],
            cluster_sizes=summed(bucket.cluster_sizes for bucket in buckets),
            kept_bytes=summed(bucket.kept_bytes for bucket in buckets),
            dropped_bytes=summed(bucket.dropped_bytes for bucket in buckets),
        )

    def by_reason(self) -> Counter[str]:
        return Counter(summed({drops.reason: drops.rows} for drops in self.drops))


def histogram(values: np.ndarray) -> dict[int, int]:
    counts = np.bincount(np.log2(values[values > 0]).astype(int))
    return {power: count for power, count in enumerate(counts.tolist()) if count}


def summed(counts: Iterable[dict[Key, int]]) -> dict[Key, int]:
    return dict(sorted(sum(map(Counter, counts), Counter()).items()))


def _examples(rows: pa.Table, raw: list[Location]) -> list[ExampleRow]:
    return [ExampleRow.model_validate(row | {"file": raw[row["file"]].uri}) for row in rows.to_pylist()]
