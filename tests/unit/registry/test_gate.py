import math

import numpy as np
import pytest
import torch
from scipy.stats import bootstrap
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from lakemill.config.evaluation import Gate
from lakemill_serving.evaluation.held_out import HeldOutDocument
from lakemill_serving.evaluation.scoring import Scores, score
from lakemill_serving.lakemill_generation import generate
from lakemill_serving.loading import LoadedModel
from lakemill_serving.release.gate import judge

FIRST_HALF = np.arange(100) < 50
GROUPS = {"source a": FIRST_HALF, "source b": ~FIRST_HALF, "new data": np.zeros(100, bool)}
DIFFICULTY = np.random.default_rng(0).uniform(1, 4, 100)  # documents differ far more than the models do
NOISE = np.random.default_rng(1).normal(0, 1, 100)
NOISE -= NOISE.mean()


def scores(bits_per_byte):
    return Scores(bits_per_byte * 500, np.full(100, 500), np.arange(100), tokens=10_000)


def verdict(challenger, groups=GROUPS):
    return judge(scores(challenger), scores(DIFFICULTY), groups, Gate(), against=1)


def test_a_small_steady_gain_is_promoted_because_scores_are_paired():
    challenger = DIFFICULTY - 0.01 + 0.01 * NOISE
    result = verdict(challenger)
    interval = bootstrap([DIFFICULTY - challenger], np.mean, alternative="greater", method="percentile", rng=0)
    assert result.promoted
    assert result.least_improvement == pytest.approx(interval.confidence_interval.low, rel=0.02)


def test_the_same_gain_lost_in_noise_is_refused():
    result = verdict(DIFFICULTY - 0.01 + 0.3 * NOISE, groups={})
    assert not result.promoted
    assert "could be chance" in result.reason


def test_an_equal_model_is_refused():
    assert not verdict(DIFFICULTY).promoted


@pytest.mark.parametrize(("harm", "promoted"), [(1.01, True), (1.03, False)])
def test_a_gain_overall_does_not_excuse_harm_to_one_source(harm, promoted):
    result = verdict(DIFFICULTY * np.where(FIRST_HALF, 0.7, harm))
    assert result.promoted == promoted
    assert promoted or "3.0% worse on source b" in result.reason


@pytest.fixture(scope="module")
def loaded():
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(["the cat sat on the mat"] * 5, vocab_size=270, special_tokens=["<|endoftext|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<|endoftext|>")
    torch.manual_seed(0)
    shape = GPT2Config(vocab_size=len(tokenizer), n_positions=32, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    return LoadedModel(GPT2LMHeadModel(shape).eval(), tokenizer, "tiny")


def test_bits_per_byte_equal_the_loss_of_transformers_window_by_window(loaded):
    texts = ["a", "the cat <|endoftext|> sat", "naïve 猫 on the mat. " * 60]
    nats = 0.0
    for text in texts:
        ids = [loaded.tokenizer.eos_token_id, *loaded.tokenizer(text, split_special_tokens=True).input_ids]
        for start in range(0, len(ids) - 1, 16):
            window = torch.tensor([ids[start : start + 17]])
            nats += loaded.model(window, labels=window).loss.item() * (window.numel() - 1)
    result = score(loaded, [HeldOutDocument(str(n), "s", text) for n, text in enumerate(texts)], window=16)
    assert result.bits_per_byte() == pytest.approx(nats / math.log(2) / len("".join(texts).encode()), rel=1e-5)


def test_greedy_generation_equals_transformers_and_goes_on_past_the_context(loaded):
    ids = loaded.tokenizer("the cat", return_tensors="pt").input_ids
    expected = loaded.tokenizer.decode(loaded.model.generate(ids, max_new_tokens=8, do_sample=False)[0])
    assert "the cat" + generate(loaded.model, loaded.tokenizer, "the cat", 8, temperature=0) == expected
    assert len(generate(loaded.model, loaded.tokenizer, "the cat " * 40, 80, temperature=0)) > 32
