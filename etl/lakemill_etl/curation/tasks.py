"""The work that executors do for curation."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.storage import Location
from lakemill_etl.curation import rules, split
from lakemill_etl.curation.split import Spares
from lakemill_etl.spark.jobs import Addressed
from lakemill_etl.tables.parts import Part, below, gathered, read_part, text_bytes, write_part
from lakemill_etl.tables.schemas import SCHEMAS

_BATCH_BYTES = 32 << 20


@dataclass(frozen=True)
class Plan:
    buckets: int
    dedup: bool
    fraction: float
    folders: Mapping[str, Location]  # for curated, dropped and history
    chosen: Mapping[str, str] = field(default_factory=dict)  # split.top_up's moves


@dataclass(frozen=True)
class Scan:
    """Files of one source of `raw`, or of the split's history."""

    files: list[Location]
    ends: Mapping[str, int] | None = None  # topics: where each input stops
    is_history: bool = False


@dataclass
class Totals:
    """One source's documents in one split."""

    documents: int = 0
    text_bytes: int = 0
    id_sums: tuple[int, ...] = (0, 0, 0, 0)  # of id_words: a hash of the set that no order or grouping changes

    def add(self, other: "Totals") -> None:
        self.documents += other.documents
        self.text_bytes += other.text_bytes
        self.id_sums = tuple(a + b for a, b in zip(self.id_sums, other.id_sums, strict=True))


@dataclass
class BucketResult:
    parts: dict[str, list[Part]] = field(default_factory=lambda: {"curated": [], "dropped": [], "history": []})
    totals: dict[tuple[str, str], Totals] = field(default_factory=dict)
    spares: dict[str, Spares] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)
    released: int = 0
    refused: int = 0


def scatter_by_id(plan: Plan, scan: Scan) -> Addressed:
    for rows in _batches(scan):
        yield from rules.by_doc_id(rows, plan.buckets) if scan.is_history else _onward(plan, rows)


def scatter_by_key(plan: Plan, scan: Scan) -> Addressed:
    for rows in _batches(scan):
        yield from rules.by_update_key(rows, plan.buckets)


def apply_updates(plan: Plan, tables: list[pa.Table]) -> Addressed:
    if tables:
        yield from _onward(plan, rules.drop_replaced(pa.concat_tables(tables)))


def settle_bucket(plan: Plan, _bucket: int, tables: list[pa.Table]) -> BucketResult:
    result = BucketResult()
    history = pa.concat_tables([split.HISTORY.empty_table(), *(t for t in tables if "state" in t.column_names)])
    if documents := [table for table in tables if "state" not in table.column_names]:
        rows = pa.concat_tables(documents)
        kept, dropped = rules.partition(rules.drop_copies(rows) if plan.dedup else rules.in_order(rows))
        assignment = split.assign(kept["doc_id"], history, plan.fraction, plan.chosen)
        result.released, result.refused = assignment.released, assignment.refused
        history = split.extend_history(history, kept["doc_id"], assignment.states)
        _write_kept(plan, kept, assignment, result)
        _write_dropped(plan, rules.in_order(dropped), result)
    result.parts["history"] = write_part(plan.folders["history"], history.sort_by("doc_id"), split.HISTORY, ("splits",))
    return result


def _onward(plan: Plan, rows: pa.Table) -> Addressed:
    if plan.dedup and pc.count_distinct(rows["doc_id"]).as_py() < len(rows):
        rows = rules.drop_copies(rows)
    return rules.by_doc_id(rows, plan.buckets)


def _batches(scan: Scan) -> Iterator[pa.Table]:
    for rows in gathered((rows for file in scan.files for rows in read_part(file)), _BATCH_BYTES):
        yield rows.cast(split.HISTORY) if scan.is_history else _prepared(rows, scan.ends)


def _prepared(rows: pa.Table, ends: Mapping[str, int] | None) -> pa.Table:
    rows = rows if ends is None else below(rows, ends)
    rows = rows.cast(SCHEMAS["raw"]).append_column("reason", pa.nulls(len(rows), pa.string()))
    return rules.drop(rows, rows["tombstone"].to_numpy(), "tombstone")


def _write_kept(plan: Plan, kept: pa.Table, assignment: split.Assignment, result: BucketResult) -> None:
    trained = assignment.states == split.TRAIN
    for source in pc.unique(kept["source"]).to_pylist():
        mine = pc.equal(kept["source"], source).to_numpy()
        train, held_out = (
            pc.count_distinct(kept["doc_id"].filter(mine & side)).as_py() for side in (trained, ~trained)
        )
        never_trained, releasable = (
            kept["doc_id"].take(np.flatnonzero(mine & able)[:1]).to_pylist()
            for able in (trained & assignment.untrained, assignment.states == split.VALIDATION)
        )
        result.spares[source] = Spares(train, held_out, never_trained, releasable)
        for name, side in ((split.TRAIN, mine & trained), (split.VALIDATION, mine & ~trained)):
            if side.any():
                rows = kept.filter(side).append_column("split", pa.repeat(name, int(side.sum())))
                sums = tuple(int(word) for word in rules.id_words(rows["doc_id"]).sum(axis=0))
                result.totals[source, name] = Totals(len(rows), text_bytes(rows), sums)
                result.parts["curated"] += write_part(plan.folders["curated"], rows, SCHEMAS["curated"], (source, name))


def _write_dropped(plan: Plan, dropped: pa.Table, result: BucketResult) -> None:
    original = pc.if_else(pc.equal(dropped["reason"], "exact_duplicate"), dropped["doc_id"], None)
    dropped = dropped.append_column("duplicate_of", original)
    result.dropped.update({count["values"]: count["counts"] for count in dropped["reason"].value_counts().to_pylist()})
    for source in pc.unique(dropped["source"]).to_pylist():
        rows = dropped.filter(pc.equal(dropped["source"], source))
        result.parts["dropped"] += write_part(plan.folders["dropped"], rows, SCHEMAS["dropped"], (source,))
