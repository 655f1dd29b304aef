"""Finding what an erasure is to remove, in every snapshot and in shards that have outlived theirs."""

import re
from dataclasses import dataclass
from fnmatch import translate

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.erasures import ERASED, ErasedRow, Selector, hashed_key
from lakemill_etl.erasure.shards import ids_containing
from lakemill_etl.lineage.retired import retired_files
from lakemill_etl.lineage.search import NAMING, Row, Test, among, current_files, either, search, stored_files
from lakemill_etl.readers.rows import doc_id
from lakemill_etl.tables.store import Tables

_TOMBSTONE = doc_id(b"")


@dataclass(frozen=True)
class Selection:
    documents: list[Row]  # with the columns of NAMING: every copy of each chosen text
    rejects: list[Row]  # with source and origin
    blocked_keys: list[str]

    @property
    def doc_ids(self) -> set[str]:
        return {row["doc_id"] for row in self.documents}

    def audit_rows(self) -> list[ErasedRow]:
        return [
            ErasedRow(**row, key_hash=hashed_key(row["source"], row["key"]) if row.get("key") is not None else None)
            for row in self.documents + self.rejects
        ]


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
    else:
        rejected = _at(selector.value) if selector.kind == "origin" else among("origin", [])
        test = rejected if selector.kind == "origin" else either(*(among(c, [selector.value]) for c in NAMING[:2]))
        doc_ids = {row["doc_id"] for row in search(tables, raw + retired, NAMING, test)}
    doc_ids.discard(_TOMBSTONE)

    documents = _distinct(search(tables, raw + retired, NAMING, among("doc_id", doc_ids)))
    columns = ["source", "origin", "reason", "detail"]
    rejects = search(tables, stored_files(tables, "rejects"), columns, rejected, omit=["detail"])
    rejects = _distinct([{name: row[name] for name in columns[:2]} for row in rejects if row["reason"] != ERASED])
    return Selection(documents, rejects, _keys_to_block(tables, documents, doc_ids))


def _keys_to_block(tables: Tables, documents: list[Row], doc_ids: set[str]) -> list[str]:
    """Not those that another document still goes by, such as a corrected version of an erased one."""
    keys = {(row["source"], row["key"]) for row in documents if row["key"] is not None}
    namesakes = search(tables, current_files(tables, "raw"), NAMING, among("key", {key for _, key in keys}))
    gone = doc_ids | {_TOMBSTONE}
    keys -= {(row["source"], row["key"]) for row in namesakes if row["doc_id"] not in gone}
    return sorted(hashed_key(source, key) for source, key in keys)


def _containing(column: str, text: str) -> Test:
    return lambda rows: pc.match_substring(rows[column], text)


def _at(glob: str) -> Test:
    """Matches an origin, or all the rows of a file or partition. A name with brackets also matches as it stands."""
    pattern = re.compile(f"{translate(glob)}|{re.escape(glob)}\\Z")

    def test(rows: pa.Table) -> pa.Array:
        inputs = pc.replace_substring_regex(rows["origin"], r"[:@]\d+$", "")
        pairs = zip(rows["origin"].to_pylist(), inputs.to_pylist(), strict=True)
        return pa.array([bool(pattern.match(origin) or pattern.match(name)) for origin, name in pairs], pa.bool_())

    return test


def _distinct(rows: list[Row]) -> list[Row]:
    return sorted({tuple(row.values()): row for row in rows}.values(), key=lambda row: (row["source"], row["origin"]))
