"""`trace doc`: where a document came from, what became of it, and which models read it."""

from typing import get_args

from lakemill.errors import UsageError
from lakemill.lineage.documents import Appearance, DocumentTrace, Fate
from lakemill.lineage.erasures import ERASED, read_erasures
from lakemill.lineage.versions import Versions
from lakemill.registry.registry import Registry
from lakemill.storage.home import Home
from lakemill_etl.lineage.lake_files import skipped_files, with_deleted_files
from lakemill_etl.lineage.retired import retired_files
from lakemill_etl.lineage.search import (
    DESCRIBING,
    NAMING,
    ColumnValues,
    all_files,
    among,
    current_files,
    either,
    search,
)
from lakemill_etl.readers.metadata import decoded
from lakemill_etl.tables.store import Tables, existing_table

_RANKS = {fate: rank for rank, fate in enumerate(get_args(Fate))}  # of several rows, the first is the answer
_SUPERSEDED = ("replaced", "deleted", "tombstone")


def trace_document(home: Home, name: str) -> DocumentTrace:
    """Trace the document that has `name` as its doc_id, key or origin."""
    found = existing_table(home, "raw")
    rows = (
        (with_deleted_files(found[0], _appearances(found[0], name)) or skipped_files(found[0], name)) if found else []
    )
    if not rows:
        raise UsageError(
            f'{home.config.name} has no document with the id, key or origin "{name}". '
            "`lakemill data dump raw` lists them."
        )
    first, *others = sorted(rows, key=lambda row: _RANKS[row.fate])
    versions = Versions(Registry(home))
    doc_ids = {row.doc_id for row in rows if row.doc_id}  # every text that has had this name
    readers, fate = versions.readers(doc_ids), first.fate
    if first.doc_id and fate == "in_dataset":
        own = readers if len(doc_ids) == 1 else versions.readers({first.doc_id})
        fate = "trained" if any(model.steps or model.inherited_from for model in own.models) else fate
    return DocumentTrace(
        **first.model_dump() | {"fate": fate},
        models=readers.models,
        unchecked=readers.unchecked,
        variants=versions.variant_readers(doc_ids),
        datasets=versions.datasets(doc_ids),
        others=others,
    )


def _appearances(tables: Tables, name: str) -> list[Appearance]:
    named = either(*(among(column, [name]) for column in ("doc_id", "key", "origin")))

    def place(row: ColumnValues) -> tuple[str, ...]:
        return row["source"], row["origin"], row["doc_id"]

    def described(files: list[str]) -> list[ColumnValues]:
        return [row | {"metadata": decoded(row["metadata"])} for row in search(tables, files, DESCRIBING, named)]

    # The last curation may be older than `raw`, so its verdicts count only for rows that are still there.
    verdicts = {
        place(row): _verdict(row)
        for table, more in (("dropped", ["reason", "duplicate_of"]), ("curated", ["split", "removed_bytes"]))
        for row in search(tables, current_files(tables, table), [*NAMING, *more, "quality"], named)
    }
    current = current_files(tables, "raw")
    rows = {
        place(row): Appearance(**row | {"fate": "ingested"} | verdicts.get(place(row), {}))
        for row in described(current)
    }
    earlier = sorted(set(all_files(tables, "raw")) - set(current)) + retired_files(tables)
    for row in described(earlier):
        rows.setdefault(place(row), Appearance(**row, fate="replaced", reason="its file changed or was removed"))
    rejects = search(tables, current_files(tables, "rejects"), ["origin", "source", "reason"], among("origin", [name]))
    erased = _erased(tables.home, name)
    rejected = [Appearance(**row, fate="rejected") for row in rejects if not (erased and row["reason"] == ERASED)]
    return [*rows.values(), *rejected, *erased]


def _verdict(row: ColumnValues) -> ColumnValues:
    row = row | {"scores": {} if row["quality"] is None else {"quality": row["quality"]}}
    if "split" in row:
        return row | {
            "removed_bytes": row["removed_bytes"] or 0,
            "fate": "in_dataset" if row["split"] == "train" else "held_out",
        }
    if row["reason"].endswith("duplicate"):
        return row | {"fate": "duplicate"}
    return row | {"fate": "replaced" if row["reason"] in _SUPERSEDED else "filtered"}


def _erased(home: Home, name: str) -> list[Appearance]:
    return [
        Appearance(doc_id=row.doc_id, source=row.source, origin=row.origin, fate="erased", reason=f"by {erasure.id}")
        for erasure in read_erasures(home)
        for row in erasure.rows
        if row.goes_by(name)
    ]
