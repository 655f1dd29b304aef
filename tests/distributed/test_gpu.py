"""The stage on CUDA and NCCL, against the same run on the CPU, in fp32, and without graphs."""

import gc
from types import SimpleNamespace

import pytest
import torch

from lakemill.config.training import Parallel
from lakemill.storage.artifacts import Trained
from lakemill_training.engine.trainer import Trainer
from lakemill_training.models.initialization import RandomWeights
from lakemill_training.parallel.boxes import Box
from lakemill_training.parallel.mesh import Mesh
from support import dense, layouts, training_stage
from support.training_stage import stage

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]

MODEL = {"layers": 2, "hidden": 128, "heads": 4, "kv_heads": 2}


def losses(folder, text, **train):
    train |= {"lr": 0.002, "dropout": 0.1}
    context = training_stage.context(folder, model=MODEL, train=train, parallel=layouts.layout(text).plain())
    return [line["loss"] for line in training_stage.read_metrics(stage.run(context).read(Trained))]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return losses(tmp_path_factory.mktemp("cpu"), "")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 5e-2)])
@pytest.mark.parametrize("text", ["", "tensor=2 sequence", "context=2", "pipeline=2", "data=2 zero=1", "data=2 zero=3"])
def test_gpus_follow_the_cpus_losses(tmp_path, on_cpu, text, precision, tolerance):
    if torch.cuda.device_count() < layouts.layout(text).ranks:
        pytest.skip("needs a GPU for each rank")
    assert losses(tmp_path, text, device="cuda", precision=precision) == pytest.approx(on_cpu, abs=tolerance)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("text", ["", "tensor=2 sequence", "context=2", "data=2 zero=1"])
def test_a_run_with_graphs_follows_the_cpus_losses(tmp_path, on_cpu, text, compiled):
    if torch.cuda.device_count() < layouts.layout(text).ranks:
        pytest.skip("needs a GPU for each rank")
    found = losses(tmp_path, text, device="cuda", precision="fp32", cuda_graphs=True, compile=compiled)
    assert found == pytest.approx(on_cpu, abs=1e-3)


class Run:
    """One GPU, with dropout and four micro-batches a step."""

    def __init__(self, family, dtype=torch.float32, **changes):
        self.model = dense.tiny(family, positions=256, hidden=256, head_dim=32, ffn_hidden=1024)
        self.train = layouts.settings(steps=6, seq_len=256, global_batch=32, micro_batch=8, lr=1e-3, dropout=0.1)
        settings = self.train.model_copy(update=changes)
        self.trainer = Trainer(self.model, settings, Parallel(), Mesh(torch.device("cuda", 0)), dtype)
        self.trainer.optimizer.load(RandomWeights(self.model, 0))

    def steps(self, first=1, last=6):
        """Each step's loss and gradient norm, on the same tokens."""
        results = [self.trainer.step(step, dense.batch(self.model, self.train, 1)) for step in range(first, last + 1)]
        return torch.tensor([(result.loss, result.grad_norm) for result in results])

    def state(self):
        tensors = {name: tensor.cpu() for name, _, tensor in self.trainer.optimizer.state()}
        return SimpleNamespace(read=lambda name, box: tensors[name][box.slices])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bf16_follows_fp32(family, compiled):
    torch.testing.assert_close(
        Run(family, torch.bfloat16, compile=compiled).steps(), Run(family).steps(), rtol=0.03, atol=0
    )


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_graphs_give_the_eager_steps_with_dropout_and_across_a_resume(family, recompute):
    eager, before, after = Run(family), *(Run(family, cuda_graphs=True, recompute=recompute) for _ in range(2))
    expected, first = eager.steps(), before.steps(1, 3)
    after.trainer.optimizer.load(before.state(), 3)
    torch.testing.assert_close(torch.cat([first, after.steps(4, 6)]), expected, rtol=1e-4, atol=0)
    name = "blocks.1.ffn.up.weight"
    weights = [run.state().read(name, Box.whole(run.model.shapes()[name])) for run in (after, eager)]
    assert (weights[0] - weights[1]).abs().mean() < 1e-6  # on average, since the backward pass adds in no fixed order


def test_replayed_masks_differ_from_step_to_step():
    assert len(set(Run("gpt2", cuda_graphs=True, lr=1e-30).steps()[:, 0].tolist())) == 6


def test_a_step_never_waits_for_the_gpu():
    run = Run("gpt2", torch.bfloat16)
    run.steps(1, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.trainer.enqueue_step(2, dense.batch(run.model, run.train, 2))
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_graphs_reserve_little_more_memory_than_eager_steps_and_no_more_as_they_replay():
    def reserved(graphs):
        gc.collect()
        torch.cuda.empty_cache()
        before, run = torch.cuda.memory_reserved(), Run("gpt2", cuda_graphs=graphs)
        run.steps(1, 2)
        early = torch.cuda.memory_reserved() - before
        run.steps(3, 6)
        return early, torch.cuda.memory_reserved() - before

    (_, eager), (early, late) = reserved(False), reserved(True)
    assert early == late < 1.5 * eager
