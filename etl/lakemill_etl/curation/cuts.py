"""Cuts: the stretches of a document that curation removes, as byte offsets. They say all about it without its text."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# `passage` is a hash of the boilerplate that the cut holds, and zero for a filter's cut.
CUTS = pa.list_(pa.struct({"start": pa.int32(), "end": pa.int32(), "passage": pa.uint64()}))

_MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


def cuts_of(
    count: int, documents: np.ndarray, starts: np.ndarray, ends: np.ndarray, passages: np.ndarray | None = None
) -> pa.Array:
    """Make the column for `count` documents from cuts in any order, each with the number of its document."""
    order = np.lexsort((starts, documents))
    passages = np.zeros(len(starts), np.uint64) if passages is None else passages
    fields = zip((starts, ends, passages), CUTS.value_type, strict=True)
    values = pa.StructArray.from_arrays([pa.array(v[order], f.type) for v, f in fields], fields=list(CUTS.value_type))
    return pa.ListArray.from_arrays(np.searchsorted(documents[order], np.arange(count + 1)).astype(np.int32), values)


def flattened(cuts: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each cut's document, start, end and passage."""
    cuts = cuts.combine_chunks() if isinstance(cuts, pa.ChunkedArray) else cuts
    start, end, passage = (field.to_numpy() for field in cuts.flatten().flatten())
    return pc.list_parent_indices(cuts).to_numpy(), start, end, passage


def united(count: int, columns: Sequence[pa.Array | pa.ChunkedArray]) -> pa.Array | pa.ChunkedArray:
    if len(columns) < 2:
        return columns[0] if columns else pa.nulls(count, CUTS)
    return cuts_of(count, *map(np.concatenate, zip(*map(flattened, columns), strict=True)))


def keys_of(cuts: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Hash each document's cuts. The hash is zero if it has none."""
    documents, starts, ends, _ = flattened(cuts)
    hashes = (starts.astype(np.uint64) << np.uint64(32) | ends.astype(np.uint64)) * _MIXERS[0]
    keys = np.zeros(len(cuts), np.uint64)
    np.add.at(keys, documents, (hashes ^ hashes >> np.uint64(29)) * _MIXERS[1])
    keys[documents] |= np.uint64(1)
    return keys


def apply_cuts(texts: pa.Array | pa.ChunkedArray, cuts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    documents, starts, ends, _ = flattened(cuts)
    if not len(documents):
        return texts
    from lakemill_etl.curation.text.cutting import without  # numba takes a second to load

    whole = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    return without(whole, np.searchsorted(documents, np.arange(len(texts) + 1)), starts, ends).cast(texts.type)
