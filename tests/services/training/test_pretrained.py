"""Continued pretraining of real models from the Hugging Face Hub, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lakemill.errors import UsageError
from lakemill.indexed.plan import DataPlan
from lakemill.storage import locate
from lakemill.storage.artifacts import Trained
from lakemill_training.checkpoint.store import CheckpointStore
from lakemill_training.data.planning import PLAN
from lakemill_training.engine.trainer import Trainer
from lakemill_training.models.huggingface.weights import PretrainedWeights
from lakemill_training.parallel.mesh import Mesh
from support import layouts, training_stage
from support.ranks import on_ranks
from support.training_stage import stage

TEXT = (
    "The river rose all night, and by morning the mill stood in a lake. Nobody in the town had seen it so high before."
)
TRAIN = {"steps": 3, "global_batch": 2, "micro_batch": 2, "lr": 1e-4, "checkpoint_every": 3}


def our_logits(tensor, origin, store, ids):
    """This rank's part of the logits, straight from the Hub's files and then from the last checkpoint."""
    model, parallel = origin.architecture(locate), layouts.layout(f"tensor={tensor}")
    trainer = Trainer(model, layouts.settings(), parallel, Mesh.build(parallel, layouts.CPU), torch.float32)
    found = []
    for weights in (PretrainedWeights(origin.fetch(locate), model), store.open(TRAIN["steps"])):
        trainer.optimizer.load(weights)
        found.append(trainer.model(torch.tensor([ids])).detach().numpy())
    return found


@pytest.mark.parametrize(("name", "tensor"), [("openai-community/gpt2", 2), ("HuggingFaceTB/SmolLM2-135M-Instruct", 3)])
def test_our_logits_are_those_of_transformers_after_import_and_after_training_and_export(tmp_path, name, tensor):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    ids, end = tokenizer.encode(TEXT), tokenizer.eos_token_id
    context = training_stage.context(
        tmp_path,
        [training_stage.write_shard(tmp_path / "train", [[*ids, end]] * 4)],
        fitted={"tokenizer": f"{tmp_path}/tokenizer/tokenizer.json", "eod_id": end, "vocab_size": len(tokenizer)},
        model={"from": name},
        train=TRAIN,
        parallel={"tensor": tensor},
    )
    origin = context.pinned.origin
    assert origin.revision
    export = stage.run(context).read(Trained).export

    plan = DataPlan.model_validate((context.work / PLAN).read_json())
    store = CheckpointStore(context.work / "checkpoints", plan.content_id)
    ours = np.concatenate(on_ranks(tensor, our_logits, tensor, origin, store, ids), axis=-1)
    losses = []
    for logits, place in zip(ours, (name, export), strict=True):
        model = AutoModelForCausalLM.from_pretrained(place, dtype=torch.float32)
        theirs = model(torch.tensor([ids]), labels=torch.tensor([ids]))
        np.testing.assert_allclose(logits, theirs.logits.detach(), rtol=0, atol=1e-3)
        losses.append((theirs.loss.item(), model.generation_config.bos_token_id, model.generation_config.eos_token_id))
    assert losses[1][0] < losses[0][0] - 0.3 and losses[1][1:] == losses[0][1:]
    assert AutoTokenizer.from_pretrained(export).chat_template == tokenizer.chat_template
    context.work.delete()  # gigabytes


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("google-t5/t5-small", 1, 'google-t5/t5-small has model_type "t5"'),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2, "parallel.tensor is 2, but the model has 9 heads. Use 1 or 3."),
        ("not a model id", 1, "neither a folder nor a model"),
    ],
)
def test_prepare_refuses_a_model_that_cannot_be_trained(tmp_path, name, tensor, message):
    with pytest.raises(UsageError, match=message):
        training_stage.context(tmp_path, model={"from": name}, parallel={"tensor": tensor})
