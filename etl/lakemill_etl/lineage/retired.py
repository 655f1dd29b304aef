"""The key and origin of documents that have left every snapshot of `raw`, so that old models can still name them."""

from collections.abc import Collection, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.erasures import read_erasures
from lakemill.storage import Location
from lakemill_etl.lineage.search import NAMING
from lakemill_etl.tables.parts import PartWriter, gathered, read_part
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import Tables

_SCHEMA = pa.schema(SCHEMAS["raw"].field(name) for name in NAMING)
_BYTES_AT_ONCE = 256 << 20


def _folder(tables: Tables) -> Location:
    return tables.home.pipeline / "retired"


def retired_files(tables: Tables) -> list[str]:
    """Those that are whole: a marker follows each."""
    stored = {info.uri for info in _folder(tables).walk()}
    return sorted(uri for uri in stored if f"{uri}.whole" in stored)


def retire(tables: Tables, going: Collection[str], staying: Iterable[str]) -> None:
    """Call before the `going` files of `raw` are deleted."""
    locate, staying = tables.home.locate, [*staying, *retired_files(tables)]
    erased = pa.array([doc_id for each in read_erasures(tables.home) for doc_id in each.doc_ids], pa.string())

    def only_here(rows: pa.Table) -> pa.Table:
        rows = _without(rows, erased)
        ids = (group["doc_id"] for uri in staying for group in read_part(locate(uri), ["doc_id"]))
        for others in gathered((pa.table({"doc_id": each}) for each in ids), _BYTES_AT_ONCE):
            rows = _without(rows, others["doc_id"].combine_chunks())
        return rows.group_by(NAMING).aggregate([])

    pieces = (rows for uri in going if locate(uri).exists() for rows in read_part(locate(uri), NAMING))
    _write(tables, map(only_here, gathered(pieces, _BYTES_AT_ONCE)))


def forget(tables: Tables, file: str, doc_ids: Collection[str]) -> None:
    """Rewrite one of the files without these documents."""
    unwanted = pa.array(list(doc_ids), pa.string())
    _write(tables, (_without(rows, unwanted) for rows in read_part(tables.home.locate(file))))
    tables.home.locate(f"{file}.whole").delete()
    discard_drafts(tables)


def discard_drafts(tables: Tables) -> None:
    whole = {uri.rpartition("/")[0] for uri in retired_files(tables)}
    for folder in _folder(tables).children():
        if folder.uri not in whole:
            folder.delete()


def _without(rows: pa.Table, doc_ids: pa.Array) -> pa.Table:
    return rows.filter(pc.invert(pc.is_in(rows["doc_id"], doc_ids)))


def _write(tables: Tables, pieces: Iterable[pa.Table]) -> None:
    with PartWriter(_folder(tables), _SCHEMA, ("retired",)) as writer:
        for rows in pieces:
            writer.write(rows)
    for part in writer.parts:
        tables.home.locate(f"{part.uri}.whole").write_bytes(b"")
