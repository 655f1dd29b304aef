"""What a step holds and sends, counted exactly: no timing."""

from functools import cache

import torch
import torch.distributed as dist

from lakemill_training.engine.trainer import Trainer
from lakemill_training.optim import zero
from lakemill_training.parallel.mesh import Mesh
from support import dense, layouts
from support.ranks import on_ranks

MODEL = dense.tiny("llama", layers=2)
SETTINGS = layouts.settings(global_batch=8, micro_batch=1)


def build(text):
    parallel = layouts.layout(text)
    trainer = Trainer(MODEL, SETTINGS, parallel, Mesh.build(parallel, layouts.CPU), torch.float32)
    trainer.optimizer.load(dense.Weights(MODEL))
    return trainer


def step(trainer):
    trainer.step(1, dense.batch(MODEL, SETTINGS, 1)[trainer.samples(1)])


def passes(text):
    """The order of this rank's forward and backward passes."""
    trainer, events = build(text), []
    trainer.model.register_forward_hook(lambda *_: events.append("F"))
    next(trainer.model.parameters()).register_hook(lambda _: events.append("B"))
    step(trainer)
    return "".join(events)


def reductions():
    """The size of each gradient reduction of a step, with a 0 where each backward pass reaches the first block."""
    zero.BUCKET_ELEMENTS = 3000
    trainer, events, reduce = build("data=2"), [], dist.all_reduce

    def watched(tensor, **options):
        events.extend([tensor.numel()] * (tensor.dtype == torch.float32))
        return reduce(tensor, **options)

    trainer.model.blocks["0"].attention_norm.weight.register_hook(lambda _: events.append(0))
    dist.all_reduce = watched
    step(trainer)
    dist.all_reduce = reduce
    return events


def measure():
    held = {stage: sum(t.nbytes for t in build(f"data=2 zero={stage}").optimizer.tensors()) for stage in range(4)}
    schedules = {name: passes(f"pipeline=2 schedule={name}") for name in ("gpipe", "1f1b")}
    return schedules | {"held": held, "reductions": reductions()}


@cache
def results():
    return on_ranks(2, measure)


def test_gpipe_runs_every_forward_first_and_1f1b_alternates_after_its_warm_up():
    first, last = results()
    assert first["gpipe"] == last["gpipe"] == "F" * 8 + "B" * 8
    assert (first["1f1b"], last["1f1b"]) == ("F" + "FB" * 7 + "B", "FB" * 8)


def test_each_gradient_is_reduced_once_a_step_in_buckets_during_the_last_backward_pass():
    events = results()[0]["reductions"]
    assert sum(events) == MODEL.parameters
    assert events[:3] == [0, 0, 0]
    assert 3 < events.index(0, 3) < len(events) - 1


def test_zero_divides_the_optimizer_state_evenly():
    for stage in (1, 2, 3):
        shares = [rank["held"][stage] / rank["held"][0] for rank in results()]
        assert sum(shares) == 1
        assert max(shares) < 0.51
