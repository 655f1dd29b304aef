"""Packed conversations and phases: the order, its inverse, and the batches that training gets."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakemill.indexed.inverse import draws_of, step_of
from lakemill.indexed.mixture import Mixture, PhasedMixture
from lakemill.indexed.order import SampleOrder
from lakemill.indexed.packing import padding_of
from lakemill.indexed.plan import DataPlan, LaterPhase, Stream
from lakemill.indexed.samples import Rows
from lakemill.indexed.spans import Documents
from lakemill_training.engine.batch import Batch

LENGTHS = st.lists(st.integers(2, 16), min_size=1, max_size=40).map(np.array)


@given(LENGTHS, st.integers(0, 5))
def test_each_epoch_holds_every_conversation_once_and_whole(lengths, seed):
    order, rows = (
        SampleOrder([Documents("a", 1, lengths, True)], 16, seed),
        (int(lengths.sum()) + padding_of(lengths, 16)) // 16,
    )
    for epoch in range(2):
        samples = [order.spans(sample) for sample in range(epoch * rows, (epoch + 1) * rows)]
        found = sorted((span.document, span.start, span.tokens, span.epoch) for spans in samples for span in spans)
        assert found == [(number, 0, length, epoch) for number, length in enumerate(lengths)]
        sizes = sorted(sum(span.tokens for span in spans) for spans in samples)
        assert sizes[-1] <= 16 and (rows == 1 or sizes[0] + sizes[1] > 16)
    assert order.tokens_read(rows + 1) == [lengths.sum() + sum(span.tokens for span in order.spans(rows))]


def test_the_packed_order_never_changes():
    order = SampleOrder([Documents("a", 1, np.array([5, 3, 3, 8, 2, 5, 4]), True)], 8, 1)
    expected = [[3], [5, 2], [6, 4], [0, 1], [3], [0, 1], [5, 2], [6, 4]]
    assert [[span.document for span in order.spans(sample)] for sample in range(8)] == expected


def test_each_phase_deals_by_its_own_weights_and_streams_go_on_where_they_stopped():
    phased = PhasedMixture([(0, [1, 0, 0]), (10, [1, 3, 0]), (50, [0, 1, 1])])
    draws = [phased.draw(sample) for sample in range(60)]
    shares = [Counter(stream for stream, _ in draws[start:stop]) for start, stop in ((0, 10), (10, 50), (50, 60))]
    assert shares == [{0: 10}, {0: 10, 1: 30}, {1: 5, 2: 5}]
    assert all(draw == phased.counts(sample)[stream] for sample, (stream, draw) in enumerate(draws))
    assert phased.counts(60) == [20, 35, 5]
    assert [PhasedMixture([(0, [2, 5])]).draw(n) for n in range(30)] == [Mixture([2, 5]).draw(n) for n in range(30)]


@given(LENGTHS, LENGTHS, st.integers(2, 12))
def test_the_inverse_finds_the_steps_that_the_order_gives(text, chat, second):
    documents = [Documents("text", 1, text), Documents("chat", 0, chat, True)]
    streams = [Stream(name=each.name, source=each.name, weight=each.weight, parts=[]) for each in documents]
    phases = [LaterPhase(first_step=second, weights=[1, 2])]
    plan = DataPlan(seed=3, seq_len=16, global_batch=2, steps=12, streams=streams, later_phases=phases)
    order = SampleOrder(documents, 16, 3, plan.mixture())
    read = {(s.stream, s.document, step) for step in range(1, 13) for n in plan.samples(step) for s in order.spans(n)}
    found = {
        (stream, number, step_of(plan, stream, draw))
        for stream, each in enumerate(documents)
        for number in range(len(each.lengths))
        for draw in draws_of(plan, stream, each, np.array([number])).tolist()
    }
    assert found == read and all(step >= second for stream, _, step in read if stream)


@pytest.mark.parametrize(
    ("masking", "opener", "targets", "positions"),
    [
        ("conversations", 0, [0, 6, 7, 0, 8, 9], [0, 1, 2, 3, 4, 5]),
        ("all", 0, [0, 6, 7, 0, 8, 9], [0, 0, 1, 2, 0, 1]),
        ("all", None, [0, -1, 7, 0, -1, 9], [0, 1, 0, 1, 2, 0]),
    ],
)
def test_a_batch_of_text_and_conversations(masking, opener, targets, positions):
    ids = np.array([[5, 0, 6, 7, 0, 8, 9], [1, 2, 0, 3, 4, -1, -1]])
    begins = np.array([[1, 0, 1, 0, 0, 1, 0], [1, 0, 0, 1, 0, 0, 0]], bool)
    counted = np.array([[1] * 7, [0, 0, 1, 0, 1, 0, 0]], bool)
    batch = Batch.of_rows(Rows(ids, begins, counted, np.array([False, True])), masking, opener)
    assert batch.targets.tolist() == [targets, [-1, 0, -1, 4, -1, -1]]
    assert batch.positions.tolist() == [positions, [0, 1, 2, 0, 1, 2]]
