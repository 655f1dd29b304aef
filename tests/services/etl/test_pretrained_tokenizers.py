"""Published tokenizers: whichever library encodes, the ids are those of tokenizers."""

import pytest
from tokenizers import Tokenizer

from lakemill_etl.tokenizing.encoders import Encoder, FastokensMismatch
from lakemill_etl.tokenizing.folder import take
from support.pipelines import paragraphs

TEXTS = [*paragraphs()[:300], "a <|endoftext|> b", "日本語 🙂 naïve\r\n\t tabs  ", "x" * 5000, " " * 300 + "I'LL"]


def test_fastokens_encodes_for_gpt2_and_gives_the_ids_of_tokenizers():
    files = take("openai-community/gpt2", "tokenizer.from")
    theirs, encoder = Tokenizer.from_buffer(files.model), Encoder(files.model, end=50256)
    theirs.encode_special_tokens = True
    encoder.check(TEXTS)
    ids, offsets = encoder.encode(TEXTS, fast=True)
    for text, start, stop in zip(TEXTS, offsets, offsets[1:], strict=False):
        assert ids[start:stop].tolist() == [*theirs.encode(text).ids, 50256]


def test_a_wordpiece_tokenizer_is_left_to_tokenizers():
    encoder = Encoder(take("google-bert/bert-base-uncased", "tokenizer.from").model, end=102)
    with pytest.raises(FastokensMismatch, match="does not support"):
        encoder.check(TEXTS)
    assert encoder.encode(["Hello world"], fast=False)[0].tolist() == [7592, 2088, 102]
