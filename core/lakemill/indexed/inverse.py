"""The sample order of `lakemill.indexed.order` run backwards: from a document to the samples that hold it."""

from bisect import bisect_right

import numpy as np

from lakemill.indexed.packing import PackedOrder
from lakemill.indexed.plan import DataPlan
from lakemill.indexed.spans import Documents, hashes


def draws_of(plan: DataPlan, stream: int, documents: Documents, chosen: np.ndarray) -> np.ndarray:
    """The draws that the run made of a stream and that hold a token of any chosen document, in rising order."""
    made, length, key = plan.draws()[stream], plan.seq_len, (plan.seed, documents.name)
    if documents.packed:
        return PackedOrder(stream, documents, length, plan.seed).draws_holding(chosen, made)
    lengths = documents.lengths.astype(np.int64)
    tokens, chosen = int(lengths.sum()), chosen[lengths[chosen] > 0]

    def first_sequence(epoch: int) -> int:
        return -(-epoch * tokens // length)

    epochs = (made - 1) * length // tokens + 1 if made else 0
    sequences = first_sequence(epochs)
    holds = np.zeros(sequences + 1, np.int64)  # +1 where a run of wanted sequences starts, -1 after its end
    for epoch in range(sequences * length // tokens + 1):  # the last sequence reaches into a later epoch
        order = np.argsort(hashes(np.arange(len(lengths)), *key, "documents", epoch))
        ends = np.empty_like(lengths)
        ends[order] = epoch * tokens + np.cumsum(lengths[order])
        # Sequences overlap by one token, so a document's first token may also close the one before.
        np.add.at(holds, ((ends[chosen] - lengths[chosen] - 1) // length).clip(0, sequences), 1)
        np.add.at(holds, ((ends[chosen] - 1) // length + 1).clip(0, sequences), -1)
    wanted = np.cumsum(holds) > 0

    found = [np.zeros(0, np.int64)]
    for epoch in range(epochs):
        first, stop = first_sequence(epoch), first_sequence(epoch + 1)
        order = np.argsort(hashes(np.arange(stop - first), *key, "sequences", epoch))
        found.append(first + np.flatnonzero(wanted[first + order]))
    draws = np.concatenate(found)
    return draws[draws < made]


def step_of(plan: DataPlan, stream: int, draw: int) -> int:
    """Find the training step, counted from 1, that read a stream's draw."""
    mixture = plan.mixture()
    return bisect_right(
        range(plan.steps + 1), draw, key=lambda steps: mixture.counts(steps * plan.global_batch)[stream]
    )
