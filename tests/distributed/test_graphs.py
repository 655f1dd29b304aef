"""The graph manager without a GPU: a tape of kernels stands in for the CUDA graph."""

from functools import cache

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from lakemill.errors import UsageError
from lakemill_training.engine import cuda_graphs
from lakemill_training.engine.trainer import Trainer
from lakemill_training.models.transformer import Transformer
from lakemill_training.parallel.mesh import Mesh
from lakemill_training.stages import preflight
from support import dense, layouts, training_stage
from support.ranks import on_ranks
from support.tape import graphs_on_tape

FAMILIES = ["llama", "gpt2"]
SPLIT = ["tensor=2", "tensor=2 sequence", "context=2", "data=2 zero=1"]
EAGER = layouts.settings(dropout=0.3)
GRAPHED = layouts.settings(dropout=0.3, cuda_graphs=True)


@graphs_on_tape()
def replayed(family, text="", **changes):
    settings = GRAPHED.model_copy(update=changes)
    return layouts.train(dense.tiny(family), settings, layouts.layout(text))


@cache
def eager(family):
    run = layouts.train(dense.tiny(family), EAGER, layouts.layout(""))
    return run | {key: layouts.assemble(dense.tiny(family), [run], key) for key in ("gradients", "weights")}


def replay_split():
    return {text: replayed("gpt2", text) for text in SPLIT}


@cache
def split_results():
    return on_ranks(2, replay_split)


@graphs_on_tape()
def trainer(family="gpt2", settings=GRAPHED):
    model = dense.tiny(family)
    built = Trainer(model, settings, layouts.layout(""), Mesh(layouts.CPU), torch.float64)
    built.optimizer.load(dense.Weights(model))
    return built, dense.batch(model, settings, 1)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_replays_give_the_eager_run_with_dropout(family, recompute):
    layouts.assert_same_run(dense.tiny(family), [replayed(family, recompute=recompute)], eager(family), 1e-10)


@pytest.mark.parametrize("text", SPLIT)
def test_replays_on_two_ranks_give_the_eager_run_of_one(text):
    layouts.assert_same_run(dense.tiny("gpt2"), [rank[text] for rank in split_results()], eager("gpt2"), 1e-10)


def test_the_model_runs_only_to_be_captured_and_its_buffers_stay_in_place():
    built, tokens = trainer()
    calls, places = [], []
    built.model.register_forward_pre_hook(lambda *_: calls.append(1))
    for step in (1, 2, 3):
        built.step(step, tokens)
        tensors = [*built.model.parameters(), *built.optimizer.replicas.gradients(), *built.optimizer.tensors()]
        places.append([tensor.data_ptr() for tensor in tensors])
    assert len(calls) == cuda_graphs.WARM_UPS + 1
    assert places[0] == places[1] == places[2]


def test_warming_up_leaves_weights_gradients_and_random_state_untouched():
    (built, tokens), (plain, _) = trainer(), trainer(settings=EAGER)
    weights, state = [each.clone() for each in built.model.parameters()], torch.get_rng_state()
    torch.testing.assert_close(built.backward(1, tokens), plain.backward(1, tokens), rtol=0, atol=1e-15)
    assert all(map(torch.equal, weights, built.model.parameters()))
    assert torch.equal(state, torch.get_rng_state())


def test_masks_differ_between_steps_and_a_run_that_captures_later_repeats_them():
    (built, tokens), (resumed, _) = trainer(), trainer()
    first, second = (built.backward(step, tokens)[0] for step in (1, 2))
    assert (first - second).abs().min() > 1e-6
    assert torch.equal(resumed.backward(2, tokens)[0], second)


def test_the_tape_refuses_a_step_that_reads_a_value(monkeypatch):
    forward = Transformer.forward
    monkeypatch.setattr(Transformer, "forward", lambda self, x, *rest: forward(self, x + 0 * int(x.max()), *rest))
    built, tokens = trainer()
    with pytest.raises(AssertionError, match="needs the host"):
        built.step(1, tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_step_runs_on_tensors_that_have_no_values(family):
    model, settings = dense.tiny(family, layers=1), layouts.settings(dropout=0.3, micro_batch=8)
    with FakeTensorMode(allow_non_fake_inputs=True):
        built = Trainer(model, settings, layouts.layout(""), Mesh(layouts.CPU), torch.bfloat16)
        assert built.enqueue_step(1, dense.batch(model, settings, 1)).shape == (settings.global_batch + 1,)


@pytest.mark.parametrize(
    ("device", "text", "message"),
    [
        ("cpu", "", "would train on the CPU"),
        ("cuda", "pipeline=2", "cannot capture parallel.pipeline 2"),
        ("auto", "data=2 zero=3", "cannot capture parallel.zero 3.*Set parallel.zero to 1"),
    ],
)
def test_prepare_refuses_what_cannot_be_captured(tmp_path, device, text, message):
    sections = {"train": {"cuda_graphs": True, "device": device}, "parallel": layouts.layout(text).plain()}
    with pytest.raises(UsageError, match=message):
        preflight.check(training_stage.configure(tmp_path, **sections))


def test_a_rank_without_cuda_refuses_graphs():
    with pytest.raises(UsageError, match="would train on the CPU"):
        Trainer(dense.tiny("gpt2"), GRAPHED, layouts.layout(""), Mesh(layouts.CPU), torch.float32)
