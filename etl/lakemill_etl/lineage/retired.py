"""The key, origin and metadata of documents that have left every snapshot of `raw`, for old models' lineage."""

from collections.abc import Collection, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.lineage.erasures import read_erasures
from lakemill.storage import Location
from lakemill_etl.lineage.search import DESCRIBING
from lakemill_etl.tables.merging import groups_to_merge
from lakemill_etl.tables.parts import ROW_GROUP_BYTES, PartFile, PartWriter, gathered, read_part
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import Tables

_SCHEMA = pa.schema(SCHEMAS["raw"].field(name) for name in DESCRIBING)
_NAME = ["doc_id", "key", "source"]
_BYTES_AT_ONCE = 256 << 20


def _folder(tables: Tables) -> Location:
    return tables.home.pipeline / "retired"


def retired_files(tables: Tables) -> list[str]:
    return sorted(_sizes(tables))


def retire(tables: Tables, going: Collection[str], staying: Iterable[str]) -> None:
    """Save the names in the `going` files of `raw` that the `staying` ones lack. Call it before the first are deleted.

    A row's name is its source, key and doc_id. Of a document that only moved within its source, the old origin is lost.
    """
    if not going:
        return
    locate, staying = tables.home.locate, [*staying, *retired_files(tables)]
    erased = pa.array([doc_id for each in read_erasures(tables.home) for doc_id in each.doc_ids], pa.string())

    def only_here(rows: pa.Table) -> pa.Table:
        rows = _without(rows, erased)
        # Gathered to the size of `rows`, so that the time is in proportion to the two together.
        for others in gathered((each for uri in staying for each in read_part(locate(uri), _NAME)), rows.nbytes):
            rows = rows.filter(pc.invert(pc.is_in(_names(rows), _names(others).combine_chunks())))
            if not len(rows):  # as after a merge, whose files come first
                break
        return rows.group_by(DESCRIBING, use_threads=False).aggregate([])

    pieces = (rows for uri in going if locate(uri).exists() for rows in read_part(locate(uri), DESCRIBING))
    _write(tables, map(only_here, gathered(pieces, _BYTES_AT_ONCE)))
    _merge_small(tables)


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


def _sizes(tables: Tables) -> dict[str, int]:
    """List the files of retired names that were written to the end, as a marker beside each shows."""
    stored = {info.uri: info.size for info in _folder(tables).walk()}
    return {uri: size for uri, size in stored.items() if f"{uri}.whole" in stored}


def _merge_small(tables: Tables) -> None:
    """Merge the small files. If this is cut short, some names are stored twice, which changes no answer."""
    locate = tables.home.locate
    for group in groups_to_merge(PartFile(uri, (), 0, size) for uri, size in _sizes(tables).items()):
        _write(
            tables,
            gathered((rows for part in group for rows in read_part(locate(part.uri), DESCRIBING)), ROW_GROUP_BYTES),
        )
        for part in group:
            locate(f"{part.uri}.whole").delete()
    discard_drafts(tables)


def _names(rows: pa.Table) -> pa.ChunkedArray:
    key = pc.binary_join_element_wise("=", rows["key"], "").fill_null("")
    return pc.binary_join_element_wise(rows["doc_id"], rows["source"], key, "\0")


def _without(rows: pa.Table, doc_ids: pa.Array) -> pa.Table:
    return rows.filter(pc.invert(pc.is_in(rows["doc_id"], doc_ids)))


def _write(tables: Tables, pieces: Iterable[pa.Table]) -> None:
    with PartWriter(_folder(tables), _SCHEMA, ("retired",)) as writer:
        for rows in pieces:
            writer.write(rows)
    for part in writer.parts:
        tables.home.locate(f"{part.uri}.whole").write_bytes(b"")
