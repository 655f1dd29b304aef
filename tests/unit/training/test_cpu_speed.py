"""What makes a step faster on a CPU changes no result."""

import os
from contextlib import closing

import numpy as np
import pytest
import torch

from lakemill.config.training import Parallel
from lakemill_training.engine.spinning import SpinSwitch
from lakemill_training.engine.trainer import Trainer
from lakemill_training.parallel import products, tiling
from lakemill_training.parallel.mesh import Mesh
from support import dense, layouts
from support.processes import wait_for


@pytest.fixture
def onednn(monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 1)


@pytest.mark.usefixtures("onednn")
def test_a_program_may_still_take_second_derivatives_and_use_torch_func():
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator, requires_grad=True) for shape in [(5, 4), (3, 4)])

    def derivatives(linear):
        (first,) = torch.autograd.grad(linear(x, weight).sin().sum(), x, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), (x, weight))
        return *second, torch.func.vmap(torch.func.grad(lambda row: linear(row, weight).sin().sum()))(x)

    torch.testing.assert_close(derivatives(products.linear), derivatives(torch.nn.functional.linear))


@pytest.mark.usefixtures("onednn")
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_onednn_gives_the_loss_and_gradients_of_the_dense_model(family, monkeypatch):
    monkeypatch.setattr(products, "_ROWS", 100)
    monkeypatch.setattr(tiling, "_TOKENS", 12)
    model, train = dense.tiny(family), layouts.settings()
    trainer = Trainer(model, train, Parallel(), Mesh.build(Parallel(), layouts.CPU), torch.float32)
    trainer.optimizer.load(dense.Weights(model))
    tokens = dense.batch(model, train, 1)
    with torch.profiler.profile() as profile:
        losses, gradients = trainer.backward(1, tokens)
    assert "lakemill::product" in {event.key for event in profile.key_averages()}

    weights, ids = {name: each.requires_grad_() for name, each in dense.Weights(model).items()}, torch.tensor(tokens)
    loss = torch.nn.functional.cross_entropy(dense.logits(model, weights, ids[:, :-1]).mT, ids[:, 1:])
    loss.backward()
    assert losses.sum().item() / ids[:, 1:].numel() == pytest.approx(loss.item(), rel=1e-5)
    for placement, gradient in zip(trainer.model.placements(), gradients, strict=True):
        np.testing.assert_allclose(gradient, weights[placement.name].grad, atol=1e-5, err_msg=placement.name)


def threads():
    return set(os.listdir("/proc/self/task"))


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
def test_threads_spin_only_while_they_do_not_wait_for_a_core():
    now, before = {"clock": 0.0, "waited": 1.0}, threads()

    def spins_after(seconds, waited):
        now.update(clock=now["clock"] + seconds, waited=now["waited"] + waited)
        switch.adjust()
        return switch.spinning

    with closing(SpinSwitch(layouts.CPU, lambda: now["waited"], lambda: now["clock"])) as switch:
        team = threads() - before
        assert len(team) > len(os.sched_getaffinity(0))  # which is what stops libgomp's spinning
        assert [spins_after(0.5, 0), spins_after(2, 1), spins_after(2, 0.1)] == [False, False, True]
        wait_for(lambda: not team & threads(), "the sleeping team to end", 60, 0.01)
        assert [spins_after(1, 0.05), spins_after(1, 0.6)] == [True, False]


@pytest.mark.usefixtures("two_threads")
def test_threads_never_spin_where_the_kernel_does_not_report_waiting():
    with closing(SpinSwitch(layouts.CPU, lambda: 0.0, iter(range(0, 100, 5)).__next__)) as switch:
        switch.adjust()
        assert not switch.spinning
