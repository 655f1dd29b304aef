"""The metadata of the documents in token shards, which know them only by id."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.indexed.doc_ids import DOC_ID, from_hex, ids_file, read_doc_ids
from lakemill.lineage.breakdown import ERASED, MISSING, NOT_KEPT, FieldValues
from lakemill.lineage.erasures import read_erasures
from lakemill.storage.artifacts import Shard
from lakemill.storage.home import Home
from lakemill_etl.curation.rules import id_bytes
from lakemill_etl.lineage.naming import places_of
from lakemill_etl.tables.parts import read_part
from lakemill_etl.tables.store import existing_table


class _Source:
    """One source's documents in order of id, with the codes of the values found for them so far."""

    def __init__(self, home: Home, shards: list[Shard], fields: Sequence[str], erased: np.ndarray) -> None:
        ids = np.concatenate([read_doc_ids(ids_file(home, shard.prefix), shard.documents) for shard in shards])
        self._shards, self._order = shards, np.argsort(ids, kind="stable")
        self._ids = ids[self._order]
        self.codes = {field: np.where(np.isin(self._ids, erased), ERASED, NOT_KEPT) for field in fields}
        self.copies_seen: Counter[int] = Counter()

    def slots(self, doc_ids: pa.ChunkedArray) -> np.ndarray:
        """Find each row's place, or -1. Without deduplication an id has several, which its rows take in turn."""
        wanted = np.frombuffer(id_bytes(doc_ids), DOC_ID)
        first, stop = (self._ids.searchsorted(wanted, side) for side in ("left", "right"))
        for row in np.flatnonzero(stop - first > 1):
            start = first[row]
            first[row] += self.copies_seen[start]
            self.copies_seen[start] += 1
        return np.where(first < stop, first, -1)

    def by_shard(self, field: str) -> Iterator[tuple[str, np.ndarray]]:
        codes = np.empty(len(self._ids), np.int32)
        codes[self._order] = self.codes[field]
        pieces = np.split(codes, np.cumsum([shard.documents for shard in self._shards]))
        return zip((shard.prefix for shard in self._shards), pieces, strict=False)


def field_values(
    home: Home, snapshot_id: int | None, shards: Sequence[Shard], fields: Sequence[str], most: int | None
) -> dict[str, FieldValues]:
    """Take each value from a snapshot of `curated` or, if that has expired or lacks the field, from a later copy.

    A field with over `most` values is left out.
    """
    erased = from_hex(doc_id for erasure in read_erasures(home) for doc_id in erasure.doc_ids)
    sources = {
        name: _Source(home, [shard for shard in shards if shard.source == name], fields, erased)
        for name in {shard.source for shard in shards}
    }
    codes = {field: {text: code for code, text in enumerate(MISSING)} for field in fields}
    found = existing_table(home, "curated")
    for files in places_of(found[0], snapshot_id) if found else ():
        if not any((source.codes[field] == NOT_KEPT).any() for source in sources.values() for field in codes):
            break
        for source in sources.values():
            source.copies_seen.clear()
        for rows in (rows for uri in files for rows in read_part(home.locate(uri), ["doc_id", "source", "metadata"])):
            rows = rows.filter(rows["metadata"].is_valid())
            for name in sources.keys() & set(pc.unique(rows["source"]).to_pylist()):
                _fill(sources[name], rows.filter(pc.equal(rows["source"], name)), codes)
            codes = {
                field: known for field, known in codes.items() if most is None or len(known) - len(MISSING) <= most
            }
    return {
        field: FieldValues(list(known), dict(pair for source in sources.values() for pair in source.by_shard(field)))
        for field, known in codes.items()
    }


def _fill(source: _Source, rows: pa.Table, codes: dict[str, dict[str, int]]) -> None:
    """Give the documents that have no value yet those of these rows. `codes` gains each field's new values."""
    slots = source.slots(rows["doc_id"])
    wanting = {field: (slots >= 0) & (source.codes[field][slots] == NOT_KEPT) for field in codes}
    stored = rows["metadata"].combine_chunks().dictionary_encode()
    texts, numbers = stored.dictionary.to_pylist(), stored.indices.to_numpy()
    parsed: dict[int, dict[str, object]] = {}
    for field, known in codes.items():
        theirs = np.full(len(texts), NOT_KEPT)
        for number in np.unique(numbers[wanting[field]]).tolist():
            if field in (values := parsed.get(number) or parsed.setdefault(number, json.loads(texts[number]))):
                theirs[number] = known.setdefault(json.dumps(values[field], sort_keys=True), len(known))
        given = wanting[field] & (theirs[numbers] != NOT_KEPT)
        source.codes[field][slots[given]] = theirs[numbers[given]]
