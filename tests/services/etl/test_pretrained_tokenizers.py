"""Published tokenizers and a published classifier, against tokenizers and transformers."""

import pytest
from tokenizers import Tokenizer

from lakemill.errors import UsageError
from lakemill_etl.tokenizing.encoders import Encoder, FastokensMismatch
from lakemill_etl.tokenizing.pretrained import take
from support.etl import KEEP_ALL, Pipeline, documents, write_jsonl
from support.pipelines import paragraphs
from support.sparkless import sparkless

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
    assert encoder.encode(["Hello world"], fast=False)[0].tolist() == [101, 7592, 2088, 102]


def test_a_tokenizer_that_loses_code_and_chinese_stops_the_stage_and_a_small_loss_is_reported(tmp_path):
    lost = [
        "int main() {\n\tif (x < 3) {\n\t\treturn 1;\n\t}\n}\n",
        "今天的河水很清，孩子们在桥下捉小鱼。",
        "駅前の本屋は夜九時まで。",
    ]
    pipeline = Pipeline(tmp_path, tokenizer={"from": "google-t5/t5-small"}, curate=KEEP_ALL)
    write_jsonl(pipeline.lake / "a.jsonl", [{"text": text} for text in lost])
    with sparkless():
        with pytest.raises(UsageError, match=r'loses [78]\d% of the text of source "docs".*max_lost_share'):
            pipeline.run("tokenize")
        write_jsonl(pipeline.lake / "b.jsonl", documents(100))
        outputs = pipeline.run("tokenize").outputs
    whole = sum(len(row["text"].encode()) for row in pipeline.rows("curated"))
    assert 90 / whole < outputs["lost"]["docs"]["share"] < 120 / whole and "loses 2." in outputs["warnings"][0]


def test_a_published_classifier_scores_as_transformers_does(tmp_path):
    from transformers import pipeline as classifier

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["A warm and lovely book.", "What a fine morning!", "A dull, dreadful mess.", "I loved it. " * 400]
    pipeline = Pipeline(tmp_path, curate=KEEP_ALL | {"quality": {"model": name}})
    write_jsonl(pipeline.lake / "a.jsonl", [{"id": str(n), "text": text} for n, text in enumerate(texts)])
    assert pipeline.run("curate").outputs["dropped"] == {"low_quality": 1}
    ours = {row["key"]: row["quality"] for row in pipeline.rows("curated") + pipeline.rows("dropped")}
    theirs = classifier("text-classification", name)(texts, top_k=None, truncation=True)
    positive = [each["score"] for labels in theirs for each in labels if each["label"] == "POSITIVE"]
    assert [ours[str(n)] for n in range(4)] == pytest.approx(positive, abs=1e-4)
