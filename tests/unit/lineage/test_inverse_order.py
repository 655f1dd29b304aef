import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lakemill.indexed.inverse import draws_of, step_of
from lakemill.indexed.order import SampleOrder
from lakemill.indexed.plan import DataPlan, Part, Stream
from lakemill.indexed.spans import Documents

streams = st.lists(
    st.tuples(st.floats(0.01, 5), st.lists(st.integers(0, 40), min_size=1, max_size=8).filter(any)),
    min_size=1,
    max_size=3,
)


@given(streams, st.integers(1, 24), st.integers(1, 4), st.integers(1, 12), st.integers(0, 9))
def test_the_steps_of_a_document_are_those_that_the_forward_order_puts_it_in(streams, seq_len, batch, steps, seed):
    documents = [Documents(f"s{n}", weight, np.array(lengths)) for n, (weight, lengths) in enumerate(streams)]
    described = [
        Stream(name=d.name, source=d.name, weight=d.weight, parts=[Part(prefix="", content_id="", tokens=1)])
        for d in documents
    ]
    plan = DataPlan(seed=seed, seq_len=seq_len, global_batch=batch, steps=steps, streams=described)
    order, expected = SampleOrder(documents, seq_len, seed), {}
    for sample in range(steps * batch):
        for span in order.spans(sample):
            expected.setdefault((span.stream, span.document), set()).add(sample // batch + 1)

    for stream, each in enumerate(documents):
        for number in range(len(each.lengths)):
            found = {step_of(plan, stream, draw) for draw in draws_of(plan, stream, each, np.array([number])).tolist()}
            assert found == expected.get((stream, number), set())
