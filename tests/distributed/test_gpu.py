"""The stage on CUDA and NCCL, against the same run on the CPU."""

import pytest
import torch

from lakemill.artifacts import Trained
from lakemill_training import stage
from support import layouts, training_stage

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
