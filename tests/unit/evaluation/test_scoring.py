"""Bits per byte and generation, against `transformers`."""

import math

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from lakemill_serving.evaluation.scores import TextScores
from lakemill_serving.lakemill_generation import generate
from lakemill_serving.loading import LoadedModel
from support.gate import score_texts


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
    result = TextScores.of(texts, score_texts(loaded, texts, window=16))
    assert result.bits_per_byte == pytest.approx(nats / math.log(2) / len("".join(texts).encode()), rel=1e-5)


def test_greedy_generation_equals_transformers_and_goes_on_past_the_context(loaded):
    ids = loaded.tokenizer("the cat", return_tensors="pt").input_ids
    expected = loaded.tokenizer.decode(loaded.model.generate(ids, max_new_tokens=8, do_sample=False)[0])
    assert "the cat" + generate(loaded.model, loaded.tokenizer, "the cat", 8, temperature=0) == expected
    assert len(generate(loaded.model, loaded.tokenizer, "the cat " * 40, 80, temperature=0)) > 32
