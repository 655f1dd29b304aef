"""When `train.compile` is on, and that all blocks share one graph. tests/services runs the real compiler."""

from functools import partial

import pytest
import torch

from lakemill.config.training import Model, Parallel, Train
from lakemill.errors import UsageError
from lakemill_training.engine.compiling import should_compile
from lakemill_training.engine.trainer import Trainer
from lakemill_training.models.architecture import design
from lakemill_training.parallel.mesh import Mesh
from support import dense, layouts

MODEL = design(Model(), vocab=4096, seq_len=128, eod_id=0)


def test_auto_compiles_only_a_run_that_is_long_for_each_rank():
    assert not should_compile(MODEL, Train(), Parallel(), "cpu")
    assert should_compile(MODEL, Train(steps=20_000), Parallel(), "cpu")
    assert not should_compile(MODEL, Train(steps=20_000), Parallel(data=4), "cpu")
    assert not should_compile(MODEL, Train(steps=20_000, compile=False), Parallel(), "cpu")


def test_without_a_compiler_auto_runs_eagerly_and_true_is_refused(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not should_compile(MODEL, Train(steps=20_000), Parallel(), "cpu")
    with pytest.raises(UsageError, match=r"needs a C\+\+ compiler. Install it, or set train.compile to auto"):
        should_compile(MODEL, Train(compile=True), Parallel(), "cpu")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_all_blocks_and_steps_share_one_unbroken_graph(family, monkeypatch):
    model, settings, graphs = dense.tiny(family), layouts.settings(dropout=0.3), []
    compiled, eager = (Trainer(model, settings, Parallel(), Mesh(layouts.CPU), torch.float64) for _ in range(2))
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    compiled.model.fuse()
    for trainer in (compiled, eager):
        trainer.optimizer.load(dense.Weights(model))
    for step in (1, 2):
        ours, expected = (trainer.step(step, dense.batch(model, settings, step)) for trainer in (compiled, eager))
        assert (ours.loss, ours.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), abs=1e-10)
    assert len(graphs) == 1
