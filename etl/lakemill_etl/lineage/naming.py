"""The keys, origins and metadata of documents that a model's shards know only by id."""

from collections.abc import Collection, Iterator

from lakemill.lineage.documents import DocumentName, SourceAndId
from lakemill.lineage.erasures import read_erasures
from lakemill.storage.home import Home
from lakemill_etl.lineage.retired import retired_files
from lakemill_etl.lineage.search import DESCRIBING, all_files, among, current_files, search
from lakemill_etl.readers.metadata import decoded
from lakemill_etl.tables.store import Tables, existing_table


def name_documents(
    home: Home, snapshot_id: int | None, wanted: Collection[SourceAndId]
) -> dict[SourceAndId, DocumentName]:
    """Name documents as a snapshot of `curated` did or, if that has expired, by a later copy of each."""
    names: dict[SourceAndId, DocumentName] = {
        (row.source, row.doc_id): DocumentName(origin=row.origin, erased=True)
        for erasure in read_erasures(home)
        for row in erasure.rows[::-1]
        if row.doc_id and (row.source, row.doc_id) in wanted
    }
    found = existing_table(home, "curated")
    if found is None:
        return names
    for files in places_of(found[0], snapshot_id):
        missing = set(wanted) - names.keys()
        if not missing:
            break
        for row in search(found[0], files, DESCRIBING, among("doc_id", {doc_id for _, doc_id in missing})):
            name = DocumentName(key=row["key"], origin=row["origin"], metadata=decoded(row["metadata"]))
            names.setdefault((row["source"], row["doc_id"]), name)
    return names


def places_of(tables: Tables, snapshot_id: int | None) -> Iterator[list[str]]:
    """List the files that may describe a snapshot's documents, in groups, with the best witness first."""
    curated = tables.find("curated")
    if snapshot_id and curated and curated.snapshot_by_id(snapshot_id):
        yield [part.uri for part in tables.parts(curated, snapshot_id)]
    yield current_files(tables, "curated")
    current = current_files(tables, "raw")
    yield current
    yield sorted(set(all_files(tables, "raw")) - set(current)) + retired_files(tables)
