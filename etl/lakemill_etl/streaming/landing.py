"""Committing one batch of messages, with its offsets."""

from contextlib import suppress

import pyarrow as pa
from pyiceberg.table import Table

from lakemill.storage.fencing import LeaseLost
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.ledger import Ledger
from lakemill_etl.streaming import upkeep
from lakemill_etl.streaming.ages import as_old_as_before, with_ages
from lakemill_etl.streaming.batch import MessageBatch
from lakemill_etl.streaming.position import ReadStart
from lakemill_etl.tables.catalog import CONFLICTS
from lakemill_etl.tables.parts import PartFile, write_part
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import Tables


def land(
    tables: Tables, source: str, pointer: str | None, start: ReadStart, batch: MessageBatch, offsets: dict[str, int]
) -> tuple[str | None, Ledger] | None:
    """Commit a batch, and return the source's new pointer and ledger.

    None means that another writer has moved `pointer` or taken over the lease, so only the table tells what landed.
    """
    with suppress(LeaseLost), ledgers.writers_lease(tables), suppress(*CONFLICTS):
        raw = tables.load("raw")
        if ledgers.pointer(raw, source) == pointer:
            ledger = _commit(tables, raw, source, start, batch, offsets)
            with suppress(*CONFLICTS):
                upkeep.forget_old_snapshots(tables, raw)
                if ledger.rejects != start.ledger.rejects or start.keep_below is not None:
                    ledgers.settle_rejects(tables, source)
                    upkeep.forget_old_snapshots(tables, tables.load("rejects"))
            return ledgers.pointer(raw, source), ledger
    return None


def _commit(
    tables: Tables, raw: Table, source: str, start: ReadStart, batch: MessageBatch, offsets: dict[str, int]
) -> Ledger:
    def with_new(table: str, parts: list[PartFile], rows: pa.Table) -> list[PartFile]:
        return upkeep.merge_small(tables, table, parts) + write_part(
            tables.data(table), rows, SCHEMAS[table], (source,)
        )

    held = [part for part in tables.parts(raw) if part.partition[0] == source]
    ledger, parts, rejects = start.ledger, held, start.ledger.rejects
    if (ends := start.keep_below) is not None:
        parts, rejects = upkeep.trim(tables, "raw", parts, ends), upkeep.trim(tables, "rejects", rejects, ends)
        inputs = with_ages(tables, held if ends else [], ledger.inputs)
        ledger = ledger.model_copy(update={"inputs": upkeep.recount(tables, parts, inputs)})
    generation = ledgers.current_generation(tables)
    new_rows, new_rejects = batch.tables(source, generation)
    new_rows = as_old_as_before(new_rows, ledger.inputs)
    parts, rejects = with_new("raw", parts, new_rows), with_new("rejects", rejects, new_rejects)
    ledger = ledger.model_copy(update={"inputs": batch.advance(ledger, offsets, generation), "rejects": rejects})
    ledgers.commit_source(tables, raw, source, ledger, set(parts) - set(held), set(held) - set(parts), "stream")
    return ledger
