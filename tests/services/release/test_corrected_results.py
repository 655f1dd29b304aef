"""A result that a release got wrong is made again after an upgrade, although its inputs have not changed."""

import json
import unicodedata

import pytest

from lakemill import IndexedDataset
from support.chat import BEGIN, instruct_tokenizer
from support.forensics import files_holding
from support.pipelines import write_documents
from support.release.code import Code
from support.release.prose import texts

WRONG = ["I write C", "I write C++", "Call 06 39 98 12 34 today."]
WRONG += [unicodedata.normalize(form, "Crème brûlée à la française") for form in ("NFC", "NFD")]


@pytest.mark.parametrize("version", ["0.1.0"])
def test_short_texts_phone_numbers_and_unicode_forms_are_curated_and_tokenized_again(tmp_path, version):
    folder, release, present = tmp_path / "pipeline", tmp_path / "release", tmp_path / "present"
    write_documents(folder / "lake" / "a.jsonl", [*WRONG, *texts(0, 40)])
    settings = {"name": "old", "sources": [{"name": "docs", "path": "lake"}], "curate": {"redact_pii": True}}
    (folder / "lakemill.yaml").write_text(json.dumps(settings | {"tokenizer": {"vocab_size": 300}}))
    for each in (release, present):
        each.mkdir()

    def dropped(lakemill):
        return [row["key"] for row in lakemill("data", "dump", "dropped")]

    with Code.released(version, release).shell(folder) as lakemill:
        lakemill("run", "--until=tokenize")
        assert dropped(lakemill) == ["a-1"]
    shards = "pipelines/old/stages/tokenize"
    before = [file for file in files_holding(folder / ".lakemill", "06 39 98") if file.startswith(shards)]
    with Code.present(present).shell(folder) as lakemill:
        stages = lakemill("run", "--until=tokenize")["stages"]
        assert [stages[name]["status"] for name in ("curate", "fit_tokenizer", "tokenize")] == ["ran", "cached", "ran"]
        assert dropped(lakemill) == ["a-4"] and lakemill("run", "--until=tokenize")["status"] == "up_to_date"
    assert [file for file in files_holding(folder / ".lakemill", "06 39 98") if file.startswith(shards)] == before != []
    assert any(file.startswith(shards) for file in files_holding(folder / ".lakemill", "Call [PHONE] today"))


@pytest.mark.parametrize("version", ["0.1.0"])
def test_only_a_tokenizer_that_lost_its_conventions_is_taken_again(tmp_path, version):
    folder, release, present = tmp_path / "pipeline", tmp_path / "release", tmp_path / "present"
    write_documents(folder / "lake" / "a.jsonl", texts(0, 40))
    instruct_tokenizer().save_pretrained(folder / "instruct")
    for name, place in (("lakemill", "./instruct"), ("plain", "openai-community/gpt2")):
        settings = {"name": name, "sources": [{"name": "docs", "path": "lake"}], "tokenizer": {"from": place}}
        (folder / f"{name}.yaml").write_text(json.dumps(settings))
    for each in (release, present):
        each.mkdir()

    with Code.released(version, release).shell(folder) as lakemill:
        for name in ("lakemill", "plain"):
            lakemill("run", "--until=tokenize", f"--config={name}.yaml")
    with Code.present(present).shell(folder) as lakemill:
        assert lakemill("run", "--until=tokenize", "--config=plain.yaml")["status"] == "up_to_date"
        tokenized = lakemill("run", "--until=tokenize")["stages"]["tokenize"]
    assert all(ids[0] == BEGIN for shard in tokenized["outputs"]["shards"] for ids in IndexedDataset(shard["prefix"]))
