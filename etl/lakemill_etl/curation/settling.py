"""Deciding the fate of one bucket's rows: dropped, trained on or held out. No text is at hand, or needed."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill_etl.curation import rules
from lakemill_etl.curation.findings import Findings
from lakemill_etl.curation.plan import CurationPlan
from lakemill_etl.curation.split.assignment import (
    HISTORY,
    TRAIN,
    VALIDATION,
    Assignment,
    SplitBalance,
    assign,
    extend_history,
)
from lakemill_etl.curation.writing import WANTED, reusable
from lakemill_etl.spark.jobs import Addressed
from lakemill_etl.tables.parts import PartFile, write_part
from lakemill_etl.tables.schemas import SCHEMAS

_WINNERS = pa.schema({"doc_id": pa.string(), "winner": pa.string(), "cluster": pa.int64()})


@dataclass
class Totals:
    """The count, size and hash of one source's documents in one split."""

    documents: int = 0
    text_bytes: int = 0  # before redaction
    id_sums: tuple[int, ...] = (0, 0, 0, 0)  # of doc_ids and text_ids: a hash that no order or grouping changes

    def add(self, other: "Totals") -> None:
        self.documents += other.documents
        self.text_bytes += other.text_bytes
        self.id_sums = tuple(a + b for a, b in zip(self.id_sums, other.id_sums, strict=True))


@dataclass
class Settlement:
    """What curation decided for one bucket, or for all of them merged."""

    parts: dict[str, list[PartFile]] = field(default_factory=lambda: {"curated": [], "dropped": [], "history": []})
    totals: dict[tuple[str, str], Totals] = field(default_factory=dict)
    balances: dict[str, SplitBalance] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    released: int = 0
    refused: int = 0
    # The text size of the kept rows that are in none of parts["curated"] yet: from `raw`, and from earlier files.
    wanted_bytes: int = 0
    trimmed_bytes: int = 0

    def groups(self) -> list[tuple[str, str, int, tuple[int, ...]]]:
        """List each source and split with the count and the hash of its documents: what content ids are made of."""
        return sorted((*group, totals.documents, totals.id_sums) for group, totals in self.totals.items())


def gather_clusters(plan: CurationPlan, tables: list[pa.Table]) -> Addressed:
    """Send each row that has near-duplicates to its cluster's bucket."""
    labels, rows = rules.having("label", tables), rules.having("reason", tables)
    if labels and rows:
        nodes = pa.array(rules.nodes_of(rows["doc_id"]))
        rows = rows.append_column("label", labels["label"].take(pc.index_in(nodes, labels["node"].combine_chunks())))
        members, _ = rules.partition(_filtered(plan, rows.filter(rows["label"].is_valid())))
        members = members.select(["label", "doc_id", *rules.FIRST_SEEN])
        yield from rules.grouped(members, members["label"].to_numpy() % np.uint64(plan.buckets))


def name_winners(plan: CurationPlan, tables: list[pa.Table]) -> Addressed:
    if tables:
        yield from rules.by_doc_id(rules.first_of_clusters(pa.concat_tables(tables)), plan.buckets)


def settle(plan: CurationPlan, bucket: int, tables: list[pa.Table]) -> tuple[Settlement, Addressed]:
    """Decide a bucket's rows, write `dropped` and the split history, and list the rows that `curated` still lacks."""
    result, onward = Settlement(), []
    history = rules.having("state", tables) or HISTORY.empty_table()
    if rows := rules.having("reason", tables):
        kept, dropped = _decided(plan, rows, rules.having("winner", tables) or _WINNERS.empty_table())
        assignment = assign(kept["doc_id"], history, plan.settings.validation_fraction, plan.chosen)
        result.released, result.refused = assignment.released, assignment.refused
        history = extend_history(history, kept["doc_id"], assignment.states)
        splits = pc.if_else(pa.array(assignment.states == TRAIN), TRAIN, VALIDATION)
        kept = kept.append_column("split", splits)
        _count_kept(kept, assignment, result)
        result.findings = Findings.of(kept, dropped, plan.raw)
        for source in pc.unique(dropped["source"]).to_pylist():
            mine = dropped.filter(pc.equal(dropped["source"], source))
            result.parts["dropped"] += write_part(plan.folders["dropped"], mine, SCHEMAS["dropped"], (source,))
        reuse = reusable(plan, bucket, kept)
        wanted = kept.select(WANTED).filter(~reuse.present)
        onward = [*reuse.trimmed, *rules.grouped(wanted, wanted["file"].to_numpy())]
        result.parts["curated"], result.trimmed_bytes = reuse.whole, reuse.trimmed_bytes
        result.wanted_bytes = int(kept["size"].to_numpy()[~reuse.present].sum())
    result.parts["history"] = write_part(plan.folders["history"], history.sort_by("doc_id"), HISTORY, ("splits",))
    return result, onward


def _filtered(plan: CurationPlan, rows: pa.Table) -> pa.Table:
    return rules.drop_judged(rules.drop_excluded(rows, plan.settings.exclude))


def _decided(plan: CurationPlan, rows: pa.Table, winners: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Return, sorted, the kept rows with their `cluster` size, and the dropped ones with `duplicate_of`."""
    rows = _filtered(plan, rows)
    rows = rules.in_order(rows) if plan.settings.dedup == "none" else rules.drop_copies(rows)
    near = pc.index_in(rows["doc_id"], winners["doc_id"].combine_chunks())
    winner = pc.coalesce(winners["winner"].take(near), rows["doc_id"])
    reason = "near_duplicate" if plan.settings.dedup == "near" else "exact_duplicate"
    rows = rules.drop(rows, pc.not_equal(winner, rows["doc_id"]).to_numpy(), reason)
    is_duplicate = pc.is_in(rows["reason"], pa.array(rules.DUPLICATES))
    copies = rows["doc_id"].filter(is_duplicate).value_counts()
    exact = pc.add(copies.field("counts").take(pc.index_in(rows["doc_id"], copies.field("values"))), 1)
    rows = rows.append_column("cluster", pc.coalesce(winners["cluster"].take(near), exact, 1))
    kept, dropped = rules.partition(rows.append_column("duplicate_of", pc.if_else(is_duplicate, winner, None)))
    return kept, rules.in_order(dropped)


def _count_kept(kept: pa.Table, assignment: Assignment, result: Settlement) -> None:
    trained, words, sizes = assignment.states == TRAIN, rules.id_words(kept["doc_id"]), kept["size"].to_numpy()
    words[kept["text_id"].is_valid().to_numpy()] += rules.id_words(kept["text_id"].drop_null())
    for source in pc.unique(kept["source"]).to_pylist():
        mine = pc.equal(kept["source"], source).to_numpy()
        train, held_out = (
            pc.count_distinct(kept["doc_id"].filter(mine & side)).as_py() for side in (trained, ~trained)
        )
        never_trained, releasable = (
            kept["doc_id"].take(np.flatnonzero(mine & able)[:1]).to_pylist()
            for able in (trained & assignment.untrained, assignment.states == VALIDATION)
        )
        result.balances[source] = SplitBalance(train, held_out, never_trained, releasable)
        for name, side in ((TRAIN, mine & trained), (VALIDATION, mine & ~trained)):
            if side.any():
                sums = tuple(words[side].sum(axis=0).tolist())
                result.totals[source, name] = Totals(int(side.sum()), int(sizes[side].sum()), sums)
