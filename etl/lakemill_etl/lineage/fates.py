"""`trace doc`: where a document came from, what became of it, and which models read it."""

from typing import Literal, get_args

from lakemill.artifacts import Record
from lakemill.erasures import ERASED, read_erasures
from lakemill.errors import UsageError
from lakemill.home import Home
from lakemill.lineage.versions import Consumer, Membership, Versions
from lakemill.tracking.registry import Registry
from lakemill_etl.lineage.retired import retired_files
from lakemill_etl.lineage.search import NAMING, Row, all_files, among, current_files, either, search
from lakemill_etl.tables.store import Tables, existing_table

Fate = Literal[
    "trained", "in_dataset", "held_out", "ingested", "duplicate", "filtered", "replaced", "rejected", "erased"
]
_RANKS = {fate: rank for rank, fate in enumerate(get_args(Fate))}  # of several rows, the first is the answer
_SUPERSEDED = ("replaced", "deleted", "tombstone")


class Appearance(Record):
    """One row that a source gave."""

    doc_id: str | None = None
    key: str | None = None
    source: str
    origin: str
    fate: Fate
    reason: str | None = None
    duplicate_of: str | None = None


class DocumentTrace(Appearance):
    models: list[Consumer]  # that consumed this text, or inherit from one that did
    datasets: list[Membership]  # the versions whose shards held it, consumed or not
    others: list[Appearance]  # further rows with that id, key or origin


def trace_document(home: Home, name: str) -> DocumentTrace:
    """`name` is a doc_id, a key or an origin."""
    found = existing_table(home, "raw")
    rows = _appearances(found[0], name) if found else []
    if not rows:
        raise UsageError(
            f'{home.config.name} has no document with the id, key or origin "{name}". '
            "`lakemill data dump raw` lists them."
        )
    first, *others = sorted(rows, key=lambda row: _RANKS[row.fate])
    versions = Versions(Registry(home))
    models = versions.consumers(first.doc_id) if first.doc_id else []
    datasets = versions.datasets(first.doc_id) if first.doc_id else []
    fate = "trained" if models and first.fate == "in_dataset" else first.fate
    return DocumentTrace(**first.model_dump() | {"fate": fate}, models=models, datasets=datasets, others=others)


def _appearances(tables: Tables, name: str) -> list[Appearance]:
    named = either(*(among(column, [name]) for column in ("doc_id", "key", "origin")))

    def place(row: Row) -> tuple[str, ...]:
        return row["source"], row["origin"], row["doc_id"]

    # The last curation may be older than `raw`, so its verdicts count only for rows that are still there.
    verdicts = {
        place(row): _verdict(row)
        for table, more in (("dropped", ["reason", "duplicate_of"]), ("curated", ["split"]))
        for row in search(tables, current_files(tables, table), NAMING + more, named)
    }
    current = current_files(tables, "raw")
    rows = {
        place(row): verdicts.get(place(row)) or Appearance(**row, fate="ingested")
        for row in search(tables, current, NAMING, named)
    }
    earlier = sorted(set(all_files(tables, "raw")) - set(current)) + retired_files(tables)
    for row in search(tables, earlier, NAMING, named):
        rows.setdefault(place(row), Appearance(**row, fate="replaced", reason="its file changed or was removed"))
    rejects = search(tables, current_files(tables, "rejects"), ["origin", "source", "reason"], among("origin", [name]))
    erased = _erased(tables.home, name)
    rejected = [Appearance(**row, fate="rejected") for row in rejects if not (erased and row["reason"] == ERASED)]
    return [*rows.values(), *rejected, *erased]


def _verdict(row: Row) -> Appearance:
    if "split" in row:
        return Appearance(**row, fate="in_dataset" if row["split"] == "train" else "held_out")
    if row["reason"].endswith("duplicate"):
        return Appearance(**row, fate="duplicate")
    return Appearance(**row, fate="replaced" if row["reason"] in _SUPERSEDED else "filtered")


def _erased(home: Home, name: str) -> list[Appearance]:
    return [
        Appearance(doc_id=row.doc_id, source=row.source, origin=row.origin, fate="erased", reason=f"by {erasure.id}")
        for erasure in read_erasures(home)
        for row in erasure.rows
        if row.goes_by(name)
    ]
