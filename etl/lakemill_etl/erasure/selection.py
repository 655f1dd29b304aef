"""Finding what an erasure is to remove, in every snapshot and in shards that have outlived theirs."""

import re
from collections.abc import Iterable
from fnmatch import translate
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.lineage.documents import DocumentRow, RejectRow
from lakemill.lineage.erasures import ERASED, Selection, Selector, hashed_key
from lakemill_etl.erasure.conditions import ids_where
from lakemill_etl.erasure.shards import ids_containing
from lakemill_etl.lineage.retired import retired_files
from lakemill_etl.lineage.search import NAMING, RowFilter, among, current_files, either, search, stored_files
from lakemill_etl.readers.rows import doc_id
from lakemill_etl.tables.store import Tables

_TOMBSTONE = doc_id(b"")
_RowT = TypeVar("_RowT", DocumentRow, RejectRow)


def select(tables: Tables, selector: Selector) -> Selection:
    raw, retired = stored_files(tables, "raw"), retired_files(tables)
    if selector.kind == "contains":
        test = _containing("text", selector.value)
        # Redaction can make the curated text differ.
        found = search(tables, raw + stored_files(tables, "curated"), ["doc_id", "text"], test, omit=["text"])
        textless = {
            row["doc_id"] for row in search(tables, retired, ["doc_id"], lambda rows: rows["doc_id"].is_valid())
        }
        doc_ids = {row["doc_id"] for row in found} | ids_containing(tables.home, textless, selector.value)
        rejected = _containing("detail", selector.value)
    elif selector.kind == "where":
        doc_ids, rejected = ids_where(tables, raw + retired, selector.value), among("origin", [])
    else:
        rejected = _at(selector.value) if selector.kind == "origin" else among("origin", [])
        test = rejected if selector.kind == "origin" else either(*(among(c, [selector.value]) for c in NAMING[:2]))
        doc_ids = {row["doc_id"] for row in search(tables, raw + retired, NAMING, test)}
    doc_ids.discard(_TOMBSTONE)

    copies = search(tables, raw + retired, NAMING, among("doc_id", doc_ids))
    documents = _distinct(DocumentRow(**row) for row in copies)
    columns = ["source", "origin", "reason", "detail"]
    refused = search(tables, stored_files(tables, "rejects"), columns, rejected, omit=["detail"])
    rejects = _distinct(RejectRow(**row) for row in refused if row["reason"] != ERASED)
    return Selection(documents, rejects, _keys_to_block(tables, documents, doc_ids))


def _keys_to_block(tables: Tables, documents: list[DocumentRow], doc_ids: set[str]) -> list[str]:
    """Hash the documents' keys, but for those that another document still has, such as a corrected version."""
    keys = {(row.source, row.key) for row in documents if row.key is not None}
    same_key = search(tables, current_files(tables, "raw"), NAMING, among("key", {key for _, key in keys}))
    gone = doc_ids | {_TOMBSTONE}
    keys -= {(row["source"], row["key"]) for row in same_key if row["doc_id"] not in gone}
    return sorted(hashed_key(source, key) for source, key in keys)


def _containing(column: str, text: str) -> RowFilter:
    return lambda rows: pc.match_substring(rows[column], text)


def _at(glob: str) -> RowFilter:
    """Match an origin, or all the rows of a file or partition. A name with brackets also matches as it stands."""
    pattern = re.compile(f"{translate(glob)}|{re.escape(glob)}\\Z")

    def test(rows: pa.Table) -> pa.Array:
        inputs = pc.replace_substring_regex(rows["origin"], r"[:@]\d+$", "")
        pairs = zip(rows["origin"].to_pylist(), inputs.to_pylist(), strict=True)
        return pa.array([bool(pattern.match(origin) or pattern.match(name)) for origin, name in pairs], pa.bool_())

    return test


def _distinct(rows: Iterable[_RowT]) -> list[_RowT]:
    return sorted(dict.fromkeys(rows), key=lambda row: (row.source, row.origin))
