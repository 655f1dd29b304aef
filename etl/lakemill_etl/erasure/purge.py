"""Erasure in the tables. Each step looks at what is there, so any can be repeated. The caller holds the leases."""

from collections import defaultdict
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.lineage.erasures import ERASED, Erasure
from lakemill.storage.hashing import digest
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion import outcome
from lakemill_etl.ingestion.ledger import Ledger
from lakemill_etl.lineage import retired
from lakemill_etl.lineage.search import ColumnValues, all_files, among, search, search_each
from lakemill_etl.maintenance import expiry
from lakemill_etl.readers.rows import doc_id
from lakemill_etl.tables.parts import PartFile, PartWriter, read_part, write_part
from lakemill_etl.tables.schemas import ADDED_COLUMNS, SCHEMAS
from lakemill_etl.tables.store import Tables

_DETAIL = outcome.erased(0).detail


class Purge:
    def __init__(self, tables: Tables, erasure: Erasure) -> None:
        self._tables, self._erasure = tables, erasure
        self._is_erased = among("doc_id", erasure.doc_ids)
        self._rejected = pa.array([f"{r.source}\0{r.origin}" for r in erasure.rows if not r.doc_id], pa.string())

    def run(self) -> None:
        tables = self._tables
        for key in tables.load("raw").properties:
            if key.startswith(ledgers.PREFIX):
                self._purge_source(source := key.removeprefix(ledgers.PREFIX))
                ledgers.settle_rejects(tables, source)
        for name in ("curated", "dropped"):
            self._purge_table(name)
        expiry.expire_holding(tables, {uri for name in SCHEMAS for uri in self._tainted(name, all_files(tables, name))})
        for file in self._tainted("raw", retired.retired_files(tables)):
            retired.forget(tables, file, self._erasure.doc_ids)
        retired.discard_drafts(tables)

    def _tainted(self, table: str, files: list[str]) -> set[str]:
        if table == "rejects":
            return set(search_each(self._tables, files, ["source", "origin", "reason"], self._is_erased_reject))
        return set(search_each(self._tables, files, ["doc_id"], self._is_erased))

    def _is_erased_reject(self, rows: pa.Table) -> pa.ChunkedArray:
        places = pc.binary_join_element_wise(rows["source"], rows["origin"], "\0")
        return pc.and_(pc.is_in(places, self._rejected), pc.not_equal(rows["reason"], ERASED))

    def _purge_table(self, name: str) -> None:
        table = self._tables.find(name)
        held = self._tables.parts(table) if table else []
        tainted = self._tainted(name, [part.uri for part in held])
        if table and (old := [part for part in held if part.uri in tainted]):
            new = [fresh for part in old for fresh in self._rewrite(name, part, self._without_erased)]
            self._tables.commit(table, new, old, summary={"lakemill.writer": "erase"})

    def _purge_source(self, source: str) -> None:
        """Move a source's erased rows from `raw` to `rejects`, so that read = accepted + rejected still holds."""
        tables, raw = self._tables, self._tables.load("raw")
        ledger = ledgers.read_ledger(tables, raw, source)
        held = [part for part in tables.parts(raw) if part.partition[0] == source]
        old = self._tainted("raw", [part.uri for part in held])
        old_rejects = self._tainted("rejects", [part.uri for part in ledger.rejects])
        # A topic's ledger moves in any case, so that a running `stream` starts over with the new blocklist.
        if not old and not old_rejects and ledger.kind != "kafka":
            return
        shadowing, removed = self._shadowing(source, held, old), []

        def strip(rows: pa.Table) -> pa.Table:
            erased = rows.filter(self._is_erased(rows))
            stays = pc.is_in(erased["update_key"], shadowing)
            sizes = {"size": pc.binary_length(erased["text"]), "stays": stays}
            removed.extend(pa.table({n: erased[n] for n in ("origin", "input", "position")} | sizes).to_pylist())
            return pa.concat_tables(
                [self._without_erased(rows).cast(SCHEMAS["raw"]), _tombstones(erased.filter(stays))]
            )

        successors = {part: self._rewrite("raw", part, strip) for part in held if part.uri in old}
        added = [fresh for parts in successors.values() for fresh in parts]
        for part in ledger.rejects:
            successors[part] = self._rewrite("rejects", part, self._blanked) if part.uri in old_rejects else [part]
        ledger = self._account(source, ledger, successors, removed)
        ledgers.commit_source(tables, raw, source, ledger, added, [part for part in held if part.uri in old], "erase")

    def _shadowing(self, source: str, held: list[PartFile], tainted: set[str]) -> pa.Array:
        """Find the keys of a keyed topic that have other messages, which an erased one must go on replacing."""
        keys: set[str] = set()
        if any(each.name == source and each.kafka and each.kafka.keyed for each in self._tables.home.config.sources):
            columns = ["doc_id", "update_key"]
            keys = {row["update_key"] for row in search(self._tables, tainted, columns, self._is_erased)} - {None}
            rows = search(self._tables, [part.uri for part in held], columns, among("update_key", keys))
            gone = self._erasure.doc_ids | {doc_id(b"")}
            keys = {row["update_key"] for row in rows if row["doc_id"] not in gone}
        return pa.array(list(keys), pa.string())

    def _account(
        self, source: str, ledger: Ledger, successors: dict[PartFile, list[PartFile]], removed: list[ColumnValues]
    ) -> Ledger:
        by_input: dict[str, list[ColumnValues]] = defaultdict(list)
        for row in removed:
            by_input[row["input"]].append(row)
        inputs = dict(ledger.inputs)
        for name, rows in by_input.items():
            changes = {
                "digest": digest([inputs[name].digest, self._erasure.id]),
                "accepted": inputs[name].accepted - sum(not row["stays"] for row in rows),
                "text_bytes": inputs[name].text_bytes - sum(row["size"] for row in rows),
            }
            inputs[name] = inputs[name].model_copy(update=changes)

        moved = [row | {"source": source, "reason": ERASED, "detail": _DETAIL} for row in removed if not row["stays"]]
        schema = SCHEMAS["rejects"]
        new_rejects = write_part(self._tables.data("rejects"), pa.Table.from_pylist(moved, schema), schema, (source,))
        holds = dict(ledger.holds)
        if ledger.kind == "files":
            for part, parts in successors.items():
                holds |= dict.fromkeys([fresh.uri for fresh in parts], holds.pop(part.uri, []))
            holds |= {part.uri: sorted(by_input) for part in new_rejects}
        rejects = [fresh for part in ledger.rejects for fresh in successors[part]] + new_rejects
        return ledger.model_copy(update={"inputs": inputs, "holds": holds, "rejects": rejects})

    def _without_erased(self, rows: pa.Table) -> pa.Table:
        return rows.filter(pc.invert(self._is_erased(rows)))

    def _blanked(self, rows: pa.Table) -> pa.Table:
        mask = self._is_erased_reject(rows)
        return _with(
            rows, reason=pc.if_else(mask, ERASED, rows["reason"]), detail=pc.if_else(mask, _DETAIL, rows["detail"])
        )

    def _rewrite(self, table: str, part: PartFile, change: Callable[[pa.Table], pa.Table]) -> list[PartFile]:
        with PartWriter(self._tables.data(table), SCHEMAS[table], part.partition) as writer:
            for rows in read_part(self._tables.home.locate(part.uri), SCHEMAS[table].names):
                writer.write(change(rows))
        return writer.parts


def _tombstones(rows: pa.Table) -> pa.Table:
    values = {"doc_id": doc_id(b""), "text": "", "tombstone": True} | dict.fromkeys(ADDED_COLUMNS)
    return _with(rows, **{name: pa.repeat(value, len(rows)) for name, value in values.items()}).cast(SCHEMAS["raw"])


def _with(rows: pa.Table, **columns: pa.Array) -> pa.Table:
    return pa.table({name: columns.get(name, rows[name]) for name in rows.column_names})
