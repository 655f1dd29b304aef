"""The 32,768-token example, on real ranks."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from lakemill import load_config
from lakemill.indexed.plan import DataPlan
from lakemill.indexed.samples import Samples
from lakemill.storage import locate
from lakemill.storage.artifacts import Trained
from lakemill_training.data.planning import PLAN
from support import training_stage
from support.training_stage import stage

EXAMPLE = Path(__file__).parents[3] / "examples/tiny-32k-context.yaml"


def test_context_2_trains_at_32_768_tokens_and_transformers_finds_the_same_loss(tmp_path):
    example = load_config(EXAMPLE)
    assert (example.train.seq_len, example.parallel.context) == (32_768, 2)
    shards = [
        training_stage.write_shard(tmp_path / split, training_stage.documents(2000, seed), split=split)
        for seed, split in enumerate(["train", "validation"])
    ]
    sections = {name: getattr(example, name).plain() for name in ("model", "train", "parallel")}
    context = training_stage.context(tmp_path, shards, **sections)
    trained = stage.run(context).read(Trained)
    lines = training_stage.read_metrics(trained)
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.1
    assert lines[-1]["peak_memory_gib"] < 2  # one head's attention matrix would take 4

    plan = DataPlan.model_validate((context.work / PLAN).read_json())
    ids = torch.from_numpy(Samples([plan.validation], plan.seq_len, 0, locate).read([0], once=True))
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(trained.export)(ids[:, :-1].clamp(min=0)).logits
    loss = torch.nn.functional.cross_entropy(logits[0], ids[0, 1:], ignore_index=-1)
    assert lines[-1]["val_loss"] == pytest.approx(loss.item(), abs=1e-4)
