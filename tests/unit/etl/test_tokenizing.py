"""The tokenizer and the shards, checked against tokenizers, transformers and megatron-core."""

import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from lakemill.errors import UsageError
from lakemill.indexed import IndexedDataset
from lakemill.storage.artifacts import Champion, Tokenized
from lakemill_etl.stages import tokenize
from lakemill_etl.tokenizing.encoders import Encoder
from support.etl import Pipeline, documents, stage, without_spark, write_jsonl

ODD = ["a", "a b", "a b c", "before <|endoftext|> after", "日本語 🙂 naïve\r\n\t tabs  ", "x" * 5000]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    pipeline = Pipeline(
        tmp_path_factory.mktemp("built"), tokenizer={"vocab_size": 400}, curate={"filters": "none", "dedup": "exact"}
    )
    write_jsonl(pipeline.lake / "a.jsonl", documents(300) + [{"text": text} for text in ODD])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenize, "SHARD_BYTES", 5000)
        pipeline.run("tokenize")
    return pipeline


def ids_by_text(pipeline, reader=IndexedDataset):
    texts = {row["doc_id"]: row["text"] for row in pipeline.rows("curated")}
    found = {}
    for shard in pipeline.outcomes["tokenize"].read(Tokenized).shards:
        dataset, sidecar = reader(shard.prefix), Path(f"{shard.prefix}.ids").read_bytes()
        rows = [dataset[n].tolist() for n in range(len(dataset))]
        assert (len(rows), sum(map(len, rows)), len(sidecar)) == (shard.documents, shard.tokens, 16 * len(rows))
        found |= {texts[sidecar[16 * n : 16 * n + 16].hex()]: ids for n, ids in enumerate(rows)}
    assert len(found) == len(texts)
    return found


def test_megatron_reads_the_shards_and_their_ids_are_those_of_tokenizers(built):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets.indexed_dataset import IndexedDataset as Theirs

    result = built.outcomes["tokenize"].read(Tokenized)
    tokenizer = Tokenizer.from_file(result.tokenizer)
    tokenizer.encode_special_tokens = True
    assert len(result.shards) > 3
    for text, ids in ids_by_text(built, Theirs).items():
        assert ids == [*tokenizer.encode(text).ids, result.eod_id]
        assert ids.count(result.eod_id) == 1 and tokenizer.decode(ids) == text


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_transformers_loads_the_tokenizer_beside_a_model_config_and_gives_the_same_ids(built, tmp_path, family):
    from transformers import AutoTokenizer

    result = built.outcomes["tokenize"].read(Tokenized)
    shutil.copytree(Path(result.tokenizer).parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    theirs, ours = AutoTokenizer.from_pretrained(tmp_path), ids_by_text(built)
    assert (theirs.eos_token_id, len(theirs)) == (result.eod_id, result.vocab_size)
    assert [theirs(text)["input_ids"] for text in ODD] == [ours[text][:-1] for text in ODD]


def test_a_given_tokenizer_gives_its_start_token_and_exactly_one_end_token_and_neither_pads_nor_cuts(tmp_path, caplog):
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "c": 70_000, "</s>": 3, "<s>": 4}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 4), ("</s>", 3)])
    words.enable_truncation(3)
    words.enable_padding(length=8)
    words.save(str(tmp_path / "words.json"))
    pipeline = Pipeline(tmp_path, tokenizer={"from": "words.json"}, curate={"filters": "none", "dedup": "exact"})
    write_jsonl(pipeline.lake / "a.jsonl", [{"text": text} for text in ("a", "a b", "a b c", "a </s> b")])
    assert pipeline.run("tokenize").outputs["vocab_size"] == 70_001
    found = ids_by_text(pipeline)
    assert [found[text] for text in ("a", "a b", "a b c")] == [[4, 1, 3], [4, 1, 2, 3], [4, 1, 2, 70_000, 3]]
    assert found["a </s> b"].count(3) == 1
    assert "fastokens does not support this tokenizer" in caplog.text


def test_fastokens_does_the_work_unless_a_sample_shows_a_difference(built, monkeypatch, caplog):
    assert json.loads((built.home.pipeline / "cache" / "shards.json").read_bytes())["unfaithful"] is None
    faithful, encoded = Encoder._quickly, []

    def sometimes_wrong(self, texts):
        encoded.extend(texts)
        return faithful(self, [text.replace("🙂 naïve", "") for text in texts])

    monkeypatch.setattr(Encoder, "_quickly", sometimes_wrong)
    monkeypatch.setattr(tokenize, "SHARD_BYTES", 5000)
    monkeypatch.setattr(tokenize, "run_each", lambda _spark, _title, function, tasks: list(map(function, tasks)))
    outcome = stage("tokenize").run(built.context("tokenize", forced=True))
    assert "fastokens gives other ids than tokenizers" in caplog.text and len(encoded) > 100
    assert outcome.content_id == built.outcomes["tokenize"].content_id


@pytest.mark.parametrize("fast", [False, True])
def test_an_end_marker_that_is_an_ordinary_piece_is_spelled_out(fast):
    vocabulary = {"a": 0, "<": 1, ">": 2, "<>": 3}
    encoder = Encoder(Tokenizer(models.BPE(vocabulary, [("<", ">")])).to_str().encode(), end=3)
    ids, offsets = encoder.encode(["<>a<>", "", "a", "<><>"], fast=fast)
    assert [part.tolist() for part in np.split(ids, offsets[1:-1])] == [
        [1, 2, 0, 1, 2, 3],
        [3],
        [0, 3],
        [1, 2, 1, 2, 3],
    ]


def test_a_truncated_shard_is_named_and_not_reused(built, caplog):
    outcome = built.outcomes["tokenize"]
    assert stage("tokenize").reuse(built.context("tokenize"), outcome)
    file = Path(outcome.outputs["shards"][1]["prefix"] + ".bin")
    whole = file.read_bytes()
    os.truncate(file, len(whole) - 2)
    assert not stage("tokenize").reuse(built.context("tokenize"), outcome)
    assert str(file) in caplog.text
    file.write_bytes(whole)


def test_the_tokenizer_is_frozen_against_new_data_and_follows_a_continued_model(built, tmp_path):
    fitted, before = built.outcomes["fit_tokenizer"], stage("fit_tokenizer").identity(built.context("fit_tokenizer"))
    other = Pipeline(tmp_path, tokenizer={"vocab_size": 400})
    assert stage("fit_tokenizer").identity(other.context("fit_tokenizer")) == before
    other.settings["tokenizer"]["edition"] = 2
    assert stage("fit_tokenizer").identity(other.context("fit_tokenizer")) != before

    data = built.outcomes["tokenize"].read(Tokenized)
    parent = Champion(version=1, recipe=built.home.config.recipe(), model_id="m", export=str(tmp_path), data=data)
    context = other.context("fit_tokenizer", parent=parent)
    assert stage("fit_tokenizer").identity(context) == before and stage("fit_tokenizer").reuse(context, fitted)
    assert not stage("fit_tokenizer").reuse(context, fitted.model_copy(update={"content_id": "refitted"}))
    assert stage("fit_tokenizer").run(context).content_id == fitted.content_id


def test_indexed_sources_need_a_tokenizer_and_no_spark(built, tmp_path):
    pipeline = Pipeline(tmp_path, sources=[{"name": "ready", "indexed": "shard"}])
    with pytest.raises(UsageError, match=r"Set tokenizer\.from"):
        pipeline.run("tokenize")
    pipeline.settings["tokenizer"] = {"from": "./nowhere"}
    with pytest.raises(UsageError, match="nowhere does not exist"):
        pipeline.run("tokenize")
    pipeline.settings["tokenizer"] = {"from": built.outcomes["tokenize"].outputs["tokenizer"]}
    with without_spark():
        assert pipeline.run("tokenize").outputs["shards"] == []
    assert pipeline.outcomes["fit_tokenizer"].content_id == built.outcomes["fit_tokenizer"].content_id
