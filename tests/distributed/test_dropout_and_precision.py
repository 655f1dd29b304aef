"""Dropout and bf16 on several ranks."""

from functools import cache

import numpy as np
import pytest
import torch

from support import dense, layouts
from support.ranks import on_ranks

MODEL = dense.tiny("gpt2")  # the family with norm biases and row-parallel biases
DROPPED = ["tensor=4", "tensor=2 sequence context=2", "tensor=2 sequence data=2 zero=1", "pipeline=2 data=2 zero=3"]
HALVED = ["tensor=2 sequence context=2", "pipeline=2 data=2 zero=1", "tensor=2 data=2 zero=3"]
# Far below the spacing of bf16 values near the weights, so that only fp32 masters can take the steps.
TINY_STEPS = layouts.settings(lr=1e-5, weight_decay=0)


def train_all():
    found = {}
    for text in DROPPED:
        settings = layouts.settings(dropout=0.3, recompute="sequence" in text)
        found["dropout", text] = layouts.train(MODEL, settings, layouts.layout(text))
    for text in HALVED:
        found["bf16", text] = layouts.train(MODEL, TINY_STEPS, layouts.layout(text), torch.bfloat16)
    return found


@cache
def results():
    return on_ranks(4, train_all)


@cache
def one_process_with_dropout():
    run = layouts.train(MODEL, layouts.settings(dropout=0.3), layouts.layout(""))
    return run | {key: layouts.assemble(MODEL, [run], key) for key in ("gradients", "weights")}


@pytest.mark.parametrize("text", DROPPED)
def test_dropout_gives_the_gradients_of_one_process_on_any_layout_and_under_recompute(text):
    layouts.assert_same_run(MODEL, [rank["dropout", text] for rank in results()], one_process_with_dropout(), 1e-10)


def test_dropout_acts_in_training_and_not_in_validation():
    frozen = layouts.settings(lr=1e-300, dropout=0.3)
    dropped, plain = layouts.train(MODEL, frozen, layouts.layout("")), dense.train(MODEL, frozen)
    assert np.abs(np.subtract(dropped["sample_losses"], plain["sample_losses"])).min() > 1e-5
    assert dropped["held_out"] == pytest.approx(plain["held_out"], abs=1e-12)


@pytest.mark.parametrize("text", HALVED)
def test_bf16_follows_float64_and_its_master_weights_take_steps_too_small_for_bf16(text):
    ranks, expected, start = (
        [rank["bf16", text] for rank in results()],
        dense.train(MODEL, TINY_STEPS),
        dense.Weights(MODEL),
    )
    np.testing.assert_allclose(ranks[0]["norms"], expected["norms"], rtol=0.02)
    error = np.abs(np.subtract(ranks[0]["sample_losses"], expected["sample_losses"])).max()
    assert 1e-4 < error < 0.03  # more than fp32 would give
    name = "blocks.1.ffn.up.weight"
    moved = layouts.assemble(MODEL, ranks, "weights")[name] - start[name].numpy()
    assert np.corrcoef(moved.flat, (expected["weights"][name] - start[name]).flatten())[0, 1] > 0.98
