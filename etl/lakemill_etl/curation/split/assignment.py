"""The held-out split. It follows from doc_id and from a history of every document that was ever curated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.errors import UsageError
from lakemill_etl.curation.rules import id_words

# "reserved" is held out although its doc_id says otherwise, so that a small source has something to be scored on.
TRAIN, VALIDATION, RESERVED = "train", "validation", "reserved"
HISTORY = pa.schema({"doc_id": pa.string(), "state": pa.string()})


@dataclass(frozen=True)
class Assignment:
    states: np.ndarray  # TRAIN, VALIDATION or RESERVED for each document
    untrained: np.ndarray  # whether it has never been in the train split
    released: int  # documents that were held out and are now trained on
    refused: int  # documents that the fraction would hold out, had they not been trained on


def assign(doc_ids: pa.ChunkedArray, history: pa.Table, fraction: float, chosen: Mapping[str, str]) -> Assignment:
    before = history["state"].take(pc.index_in(doc_ids, history["doc_id"].combine_chunks())).fill_null("").to_numpy()
    falls_out = _falls_out(doc_ids, fraction)
    states = np.where(falls_out, VALIDATION, TRAIN).astype(object)
    settled = (before == TRAIN) | (before == RESERVED)
    states[settled] = before[settled]
    for doc_id, state in chosen.items():
        states[pc.equal(doc_ids, doc_id).to_numpy()] = state
    released = (before == VALIDATION) & (states == TRAIN)
    return Assignment(states, before != TRAIN, int(released.sum()), int((falls_out & (before == TRAIN)).sum()))


def _falls_out(doc_ids: pa.ChunkedArray, fraction: float) -> np.ndarray:
    return id_words(doc_ids)[:, 1] < fraction * 2**32  # not the first word: shards and samples are ordered by that one


def reserved_among(held_out: pa.ChunkedArray, fraction: float) -> dict[str, str]:
    """Choose the moves that keep these documents held out: of those few that their doc_id does not."""
    return (
        dict.fromkeys(held_out.filter(~_falls_out(held_out, fraction)).to_pylist(), RESERVED) if len(held_out) else {}
    )


def extend_history(history: pa.Table, doc_ids: pa.ChunkedArray, states: np.ndarray) -> pa.Table:
    present = pa.table([doc_ids, pa.array(states, pa.string())], schema=HISTORY)
    absent = history.filter(pc.invert(pc.is_in(history["doc_id"], doc_ids.combine_chunks())))
    return pa.concat_tables([absent, present.group_by(HISTORY.names, use_threads=False).aggregate([])]).sort_by(
        "doc_id"
    )


@dataclass
class SplitBalance:
    """How many distinct documents a source has in each split, and which could move if one split is empty."""

    train: int = 0
    held_out: int = 0
    never_trained: list[str] = field(default_factory=list)  # the lowest such doc_id in train, in each bucket
    releasable: list[str] = field(default_factory=list)  # the same among those held out by doc_id alone

    def add(self, other: "SplitBalance") -> None:
        self.train += other.train
        self.held_out += other.held_out
        self.never_trained += other.never_trained
        self.releasable += other.releasable


def fill_empty_splits(sources: Mapping[str, SplitBalance]) -> dict[str, str]:
    """Choose the documents to move so that each source, or failing that the whole dataset, has both splits."""
    moves = {}
    for balance in sources.values():
        if not balance.held_out and balance.train > 1 and balance.never_trained:
            moves[min(balance.never_trained)] = RESERVED
    for balance in sources.values():
        if not balance.train and balance.releasable:
            moves.setdefault(min(balance.releasable), TRAIN)
    whole = SplitBalance()
    for balance in sources.values():
        whole.add(balance)
    if whole.train + whole.held_out < 2:
        raise UsageError(
            "Curation kept only one document, but training needs one and evaluation another. Add documents; if one "
            "text file holds a document a line, set format: lines on its source."
        )
    released = [doc_id for doc_id, state in moves.items() if state == TRAIN]
    if RESERVED in moves.values() or whole.held_out > len(released):
        return moves
    if released:
        return {doc_id: state for doc_id, state in moves.items() if doc_id != min(released)}
    if whole.never_trained:
        return {min(whole.never_trained): RESERVED}
    raise UsageError(
        "No document can be held out: those that were are gone, and all others have been in the train split. "
        "Add a new document, or give the pipeline a new name to start afresh."
    )
