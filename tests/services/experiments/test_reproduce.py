"""`lakemill reproduce`, after the lake and the config have moved on. The tests share a home, and run in order."""

import json
from pathlib import Path

import pytest

from lakemill import UsageError
from support.pipelines import paragraphs, write_documents, write_pipeline
from support.sparkless import sparkless
from support.trials import call, outputs, sets, weights

SOURCES = [{"name": "docs", "path": "lake", "id_field": "id", "on_delete": "drop"}]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    with sparkless():
        yield write_pipeline(tmp_path_factory.mktemp("reproduce"), 100, sources=SOURCES, train={"decay": "wsd"})


@pytest.fixture(scope="module")
def versions(config):
    """Version 2 goes on from before version 1's decay."""
    lake = config.parent / "lake"
    write_documents(lake / "second.jsonl", paragraphs()[100:130])
    runs = [call(config, "run", "--set=train.micro_batch=4")]
    write_documents(lake / "third.jsonl", paragraphs()[130:200])
    write_documents(lake / "second.jsonl", paragraphs()[200:220])
    runs.append(call(config, "run", *sets("retrain.mode=continue", "retrain.replay=0.5")))
    (lake / "first.jsonl").unlink()
    config.write_text(config.read_text().replace("lr: 0.01", "lr: 0.02"))
    runs.append(call(config, "run"))
    assert outputs(runs[1], "train")["parent_step"] == 14
    return {outputs(run, "register")["version"]: run for run in runs}


@pytest.mark.parametrize("version", [1, 2])
def test_it_gives_the_same_bytes_in_a_new_folder(config, versions, version):
    first, result = outputs(versions[version], "train")["export"], call(config, "reproduce", version)
    assert result["identical"] and result["export"] != first and weights(result["export"]) == weights(first)
    assert call(config, "status", result["run_id"])["stages"]["train"]["status"] == "ran"
    assert len(call(config, "models", "list")) == 3
    assert call(config, "run")["status"] == "up_to_date" and call(config, "verify")["ok"]


def test_other_weights_are_reported_with_the_step_where_they_part(config, versions):
    files = (config.parent / ".lakemill/pipelines/small/models").iterdir()
    [file] = (each for each in files if json.loads(each.read_text())["version"] == 3)
    record = json.loads(file.read_text())
    record["config"]["train"]["lr"] = 0.005
    file.write_text(json.dumps(record))
    result = call(config, "reproduce", 3)
    assert (result["identical"], result["first_different_step"]) == (False, 2)


def test_lost_shards_are_made_again_from_the_snapshot(config, versions):
    files = [Path(f"{shard['prefix']}.bin") for shard in outputs(versions[1], "tokenize")["shards"]]
    saved = {file: file.read_bytes() for file in files}
    for file in files:
        file.unlink()
    try:
        assert call(config, "reproduce", 1)["identical"]
    finally:
        for file, data in saved.items():
            file.write_bytes(data)


def test_it_names_what_gc_or_an_erasure_took(config, versions):
    for version in (2, 3):
        call(config, "models", "promote", version)
    call(config, "gc", *sets("keep.versions=1", "keep.variant_days=0"))
    with pytest.raises(UsageError, match=r"`gc` has freed its token shards, and its snapshot \d+"):
        call(config, "reproduce", 1)
    with pytest.raises(UsageError, match="freed the checkpoint of step 14 of its parent, version 1"):
        call(config, "reproduce", 2)
    key = call(config, "trace", "step", 1, "--model=3")["documents"][0]["key"]
    erasure = call(config, "erase", "--doc", key, "--yes")["erasure"]
    with pytest.raises(UsageError, match=f"erasure {erasure} removed documents"):
        call(config, "reproduce", 3)
