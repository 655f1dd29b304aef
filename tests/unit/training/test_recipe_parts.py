"""Muon against torch's, the schedule, the first weights, and a run's length."""

import numpy as np
import pytest
import torch

from lakemill import load_config
from lakemill.config.training import Train
from lakemill.errors import UsageError
from lakemill.indexed.plan import Part
from lakemill_training.data.mixture import mix
from lakemill_training.engine.trainer import Trainer
from lakemill_training.models.initialization import RandomWeights
from lakemill_training.optim.schedule import last_steady_step, learning_rate
from lakemill_training.optim.whole_matrices import deal
from lakemill_training.parallel.boxes import Box
from lakemill_training.parallel.mesh import Mesh
from support import dense, layouts, training_stage


def test_muon_agrees_with_torchs_to_the_rounding_of_bf16():
    model, train = dense.tiny("qwen3"), layouts.settings(optimizer="muon", grad_clip=None)
    trainer = Trainer(model, train, layouts.layout(""), Mesh(layouts.CPU), torch.float32)
    trainer.optimizer.load(first := dense.Weights(model))
    ours = dict(trainer.model.named_parameters())
    theirs = {name: each.detach().clone() for name, each in ours.items() if name[0] == "b" and each.ndim == 2}
    optimizer = torch.optim.Muon(theirs.values(), train.lr, train.weight_decay, adjust_lr_fn="match_rms_adamw")
    for step in (1, 2, 3):
        gradients = trainer.backward(step, dense.batch(model, train, step))[1]
        for name, gradient in zip(ours, gradients, strict=True):
            if name in theirs:
                theirs[name].grad = gradient.clone()
        trainer.optimizer.step(gradients, torch.ones(()), train.lr)
        optimizer.step()
    assert len(theirs) == 21
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() < 0.03 * (expected - first[name]).norm(), name


def test_each_matrix_is_dealt_once_and_the_ranks_get_about_the_same_work():
    shapes = [(1024, 1024), (256, 1024), (256, 1024), (1024, 1024), (2816, 1024), (2816, 1024), (1024, 2816)] * 16
    rounds = deal(shapes, 8)
    assert sorted(index for each in rounds for theirs in each for index in theirs) == list(range(len(shapes)))

    def cost(indices):
        return sum(min(shapes[i]) ** 2 * (2 * max(shapes[i]) + min(shapes[i])) for i in indices)

    assert sum(max(map(cost, each)) for each in rounds) < 1.1 * cost(range(len(shapes))) / 8


def test_wsd_warms_up_holds_and_falls_in_a_line():
    train = Train(steps=10, lr=1.0, warmup_steps=2, decay="wsd", decay_share=0.4, min_lr_ratio=0.2)
    assert [learning_rate(train, step) for step in range(1, 11)] == pytest.approx([0.5, *[1] * 5, 0.8, 0.6, 0.4, 0.2])
    assert last_steady_step(train) == 6


def test_a_model_drawn_by_fan_in_starts_at_the_loss_of_guessing_and_learns_in_every_layer():
    model, train = dense.tiny("qwen3", tied=False), layouts.settings(optimizer="muon", weight_decay=0)
    weights, trainer = (
        RandomWeights(model, 0, "fan_in"),
        Trainer(model, train, layouts.layout(""), Mesh(layouts.CPU), torch.float32),
    )
    trainer.optimizer.load(weights)
    losses = [trainer.step(step, dense.batch(model, train, 1)).loss for step in range(1, 5)]
    assert losses[0] == pytest.approx(np.log(257)) and losses[-1] < losses[0]
    for name, parameter in trainer.model.named_parameters():
        assert not torch.equal(parameter, weights.read(name, Box.whole(parameter.shape))), name


@pytest.mark.parametrize(("new", "old", "steps"), [(1000, 0, 20), (1001, 0, 21), (1000, 9000, 40), (0, 9000, 180)])
def test_epochs_count_the_new_tokens_and_replay_comes_on_top(new, old, steps):
    new, old = ({"docs": [Part(prefix="p", content_id="c", tokens=count)] if count else []} for count in (new, old))
    assert mix(new, old, {"docs": None}, 0.5, Train(epochs=2, seq_len=10, global_batch=10), []).steps == steps


def test_a_config_has_one_length_and_an_override_replaces_it(tmp_path):
    def train(text, *overrides):
        (file := tmp_path / "lakemill.yaml").write_text(f"name: a\nsources: [{{name: a, path: a}}]\ntrain: {{{text}}}")
        return load_config(file, overrides).train

    with pytest.raises(UsageError, match="both steps and epochs"):
        train("steps: 200, epochs: 1")
    assert train("epochs: 1", "train.steps=7") == Train(steps=7)
    by_epochs = train("steps: 7", "train.epochs=2")
    assert by_epochs == Train.model_validate(by_epochs.plain()) == Train(epochs=2)


def test_a_rate_for_an_output_layer_that_is_the_embedding_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"set model\.tie_embeddings to false"):
        training_stage.context(tmp_path, train={"output_lr_ratio": 2})
