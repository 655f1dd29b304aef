"""What a curation found, for its messages and the data report. None of it is text, and none grows with the corpus."""

from collections import Counter
from collections.abc import Iterable
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.storage import Location
from lakemill.storage.artifacts import Record
from lakemill_etl.curation import rules
from lakemill_etl.curation.cuts import flattened

Key = TypeVar("Key", int, str)

SCORE_BINS = 20
_NAMING = ["doc_id", "origin", "source", "file", "duplicate_of", "quality"]
_EXAMPLES, _CLUSTERS, _PASSAGES = 3, 10, 10
_PASSAGES_A_BUCKET = 50  # a bucket is a fair sample, so the commonest of all are among each one's


class ExampleRow(Record):
    doc_id: str
    origin: str
    source: str
    file: str  # the file of `raw` that held its text
    duplicate_of: str | None = None
    quality: float | None = None
    span: tuple[int, int] | None = None  # the bytes of its text that are meant, if not all

    @property
    def quote_id(self) -> str:
        return f"{self.doc_id}:{self.span[0]}" if self.span else self.doc_id


class Drops(Record):
    source: str
    reason: str
    rows: int
    examples: list[ExampleRow]  # those with the lowest doc_id, which is a fair draw


class DuplicateCluster(Record):
    rows: int
    kept: ExampleRow


class Scores(Record):
    """The scores of one source's rows that reached the quality filter."""

    rows: list[int]  # in SCORE_BINS equal bins
    text_bytes: list[int]
    above: list[ExampleRow]  # the nearest to the threshold, on each side
    below: list[ExampleRow]

    @classmethod
    def of(cls, rows: pa.Table, raw: list[Location]) -> Self:
        bins = np.minimum((rows["quality"].to_numpy() * SCORE_BINS).astype(int), SCORE_BINS - 1)

        def nearest(side: pa.Table, order: str) -> list[ExampleRow]:
            keys = [("quality", order), ("doc_id", "ascending"), ("origin", "ascending")]
            return _examples(side.take(pc.select_k_unstable(side, _EXAMPLES, keys)), raw) if len(side) else []

        return cls(
            rows=np.bincount(bins, minlength=SCORE_BINS).tolist(),
            text_bytes=np.bincount(bins, rows["size"].to_numpy(), SCORE_BINS).astype(int).tolist(),
            above=nearest(rows.filter(rows["reason"].is_null()), "ascending"),
            below=nearest(rows.filter(pc.equal(rows["reason"], rules.LOW_QUALITY)), "descending"),
        )

    @classmethod
    def merged(cls, buckets: list[Self]) -> Self:
        return cls(
            rows=np.sum([each.rows for each in buckets], axis=0).tolist(),
            text_bytes=np.sum([each.text_bytes for each in buckets], axis=0).tolist(),
            above=sorted((row for each in buckets for row in each.above), key=lambda row: row.quality or 0)[:_EXAMPLES],
            below=sorted((row for each in buckets for row in each.below), key=lambda row: -(row.quality or 0))[
                :_EXAMPLES
            ],
        )


class Passage(Record):
    """Boilerplate that was cut from kept documents."""

    hash: str
    times: int
    example: ExampleRow


class Findings(Record):
    drops: list[Drops] = []
    clusters: list[DuplicateCluster] = []  # the largest
    # Histograms: bin n counts the values from 2^n up to twice that.
    cluster_sizes: dict[int, int] = {}
    kept_bytes: dict[int, int] = {}
    dropped_bytes: dict[int, int] = {}
    passages: list[Passage] = []  # the commonest
    # By source:
    scores: dict[str, Scores] = {}
    boilerplate_bytes: dict[str, int] = {}  # cut from kept documents
    without_url: dict[str, int] = {}  # kept documents that the blocklist could not check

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
        scored = _scored(kept, dropped)
        holders, starts, ends, passages = flattened(kept["cuts"])
        cut = np.bincount(holders, (ends - starts) * (passages != 0), len(kept)).astype(np.int64)
        return cls(
            passages=_commonest(kept, raw),
            scores={
                source: Scores.of(scored.filter(pc.equal(scored["source"], source)), raw)
                for source in pc.unique(scored["source"]).to_pylist()
            },
            boilerplate_bytes=_by_source(kept, cut),
            without_url=_by_source(kept, kept["lacks_url"].to_numpy().astype(np.int64)),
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
        passages = [passage for bucket in buckets for passage in bucket.passages]
        times, first = (
            summed({each.hash: each.times} for each in passages),
            {each.hash: each for each in passages[::-1]},
        )
        commonest = sorted(times, key=lambda each: -times[each])[:_PASSAGES]
        sources = sorted({source for bucket in buckets for source in bucket.scores})
        return cls(
            passages=[first[each].model_copy(update={"times": times[each]}) for each in commonest],
            scores={name: Scores.merged([b.scores[name] for b in buckets if name in b.scores]) for name in sources},
            boilerplate_bytes=summed(bucket.boilerplate_bytes for bucket in buckets),
            without_url=summed(bucket.without_url for bucket in buckets),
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
    total = Counter[Key]()
    for each in counts:
        total.update(each)
    return dict(sorted((+total).items()))


def _scored(kept: pa.Table, dropped: pa.Table) -> pa.Table:
    """Take the rows that the quality filter decided on, which includes those that then proved to be duplicates."""
    reached = dropped.filter(pc.is_in(dropped["reason"], pa.array([rules.LOW_QUALITY, *rules.DUPLICATES])))
    rows = pa.concat_tables(each.select([*_NAMING, "reason", "size"]) for each in (kept, reached))
    return rows.filter(rows["quality"].is_valid())


def _commonest(kept: pa.Table, raw: list[Location]) -> list[Passage]:
    holders, starts, ends, passages = flattened(kept["cuts"])
    hashes, first, times = np.unique(passages, return_index=True, return_counts=True)
    top = [each for each in np.argsort(-times, kind="stable")[:_PASSAGES_A_BUCKET] if hashes[each]]
    examples = _examples(kept.take(holders[first[top]]), raw)
    return [
        Passage(
            hash=f"{hashes[each]:016x}",
            times=times[each],
            example=example.model_copy(update={"span": (int(starts[first[each]]), int(ends[first[each]]))}),
        )
        for each, example in zip(top, examples, strict=True)
    ]


def _by_source(rows: pa.Table, amounts: np.ndarray) -> dict[str, int]:
    some = pa.table({"source": rows["source"], "amount": amounts}).filter(amounts > 0)
    sums = some.group_by("source", use_threads=False).aggregate([("amount", "sum")])
    return dict(zip(sums["source"].to_pylist(), sums["amount_sum"].to_pylist(), strict=True))


def _examples(rows: pa.Table, raw: list[Location]) -> list[ExampleRow]:
    return [ExampleRow(**row | {"file": raw[row["file"]].uri}) for row in rows.select(_NAMING).to_pylist()]
