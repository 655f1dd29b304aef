"""A model of each family, made by `transformers`, goes through the engine to the planner and to the server."""

import copy
from typing import get_args

import pytest
import torch

from lakemill.config.serving import TOKEN_VARIABLE
from lakemill.config.training import Parallel
from lakemill.storage import locate
from lakemill_training.engine.trainer import Trainer
from lakemill_training.models.architecture import Architecture
from lakemill_training.models.families import FAMILIES
from lakemill_training.models.huggingface.origin import Origin
from lakemill_training.models.huggingface.weights import PretrainedWeights
from lakemill_training.parallel.mesh import Mesh
from lakemill_training.planner.report import make_report
from lakemill_training.sync.plan import SyncPlan
from lakemill_training.sync.pusher import Pusher
from support import layouts
from support.serving import TOKEN, configure, greedy, save, serving, tiny_model


@pytest.fixture(params=FAMILIES)
def theirs(request, tmp_path):
    model = copy.deepcopy(tiny_model(request.param))
    model.config.scale_attn_by_inverse_layer_idx = False  # which the server takes, and training refuses
    model = type(model)(model.config).eval()
    model.load_state_dict({name: each.bfloat16() for name, each in tiny_model(request.param).state_dict().items()})
    save(model, tmp_path / "model")
    return model


def test_the_architecture_knows_every_family():
    assert set(get_args(Architecture.model_fields["family"].annotation)) == set(FAMILIES)


def test_the_weights_that_the_engine_pushes_generate_what_transformers_does(theirs, tmp_path, monkeypatch):
    folder, mesh = tmp_path / "model", Mesh.build(Parallel(), layouts.CPU)
    model = Origin(place=str(folder)).architecture(locate)
    trainer = Trainer(model, layouts.settings(optimizer="muon"), Parallel(), mesh, torch.float32)
    trainer.optimizer.load(PretrainedWeights(folder, model))
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    with serving(str(folder), configure(tmp_path / "home", sync={"token": TOKEN})) as client:
        plan = SyncPlan(url=client.url, every=1, precision="bf16", tokenizer=str(folder / "tokenizer.json"))
        pusher = Pusher(plan, model, locate, mesh.world, print)
        pusher.after_step(3, trainer.optimizer, last=True)
        pusher.finish()
        answer = client.complete(model="preview")
    assert (answer.model, answer.choices[0].text) == ("preview:step-3", greedy(theirs, "the mill", 16))


def test_the_plan_counts_the_parameters_of_transformers(theirs, tmp_path):
    train = {"seq_len": 8, "optimizer": "muon", "device": "cpu"}
    config = configure(tmp_path / "home", model={"from": str(tmp_path / "model")}, train=train)
    assert make_report(config).parameters == theirs.num_parameters()
