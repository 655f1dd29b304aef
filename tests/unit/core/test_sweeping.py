"""Which folders of a stage's cache `gc` deletes, given what is in use."""

from pathlib import Path

import pytest

from lakemill.config import Config
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.sweeping import Sweeper
from lakemill.storage.artifacts import InUse, pretrained_in_use
from lakemill.storage.home import Home
from lakemill_training.stages.train import TrainModel

FILES = [
    "a/work/attempt-1/model/config.json",
    "a/work/attempt-1/model/model.safetensors",
    "a/work/attempt-1/stages/x/work/note.json",
    "a/work/attempt-2/metrics.jsonl",
    "a/work/checkpoints/10/part.safetensors",
    "a/work/data_plan.json",
    "b/work/data_plan.json",
]
WHOLE = [FILES[0], FILES[1], FILES[2], FILES[4], FILES[5]]


def left(tmp_path, needed=None, lineage=None):
    home = Home(Config(name="p", home=str(tmp_path / "stages"), sources=[{"name": "docs", "path": "/lake"}]))
    stored = StoredResults(home, "train")
    for name in FILES:
        (stored.folder / name).write_bytes(b"x")
    freed = Sweeper(home, needed or InUse(), lineage or InUse(), dry_run=False).sweep(TrainModel(), stored)
    names = [name for name in FILES if Path(stored.folder.uri, name).exists()]
    assert freed == len(FILES) - len(names)
    return names


@pytest.mark.parametrize("name", FILES[:3])
def test_a_file_in_use_keeps_its_attempt_and_what_the_attempts_share(tmp_path, name):
    assert left(tmp_path, InUse.of([f"{tmp_path}/stages/pipelines/p/stages/train/{name}"])) == WHOLE


def test_a_copy_of_a_home_keeps_what_its_records_name_in_the_original(tmp_path):
    assert left(tmp_path, InUse.of([f"/elsewhere/pipelines/p/stages/train/{FILES[0]}"])) == WHOLE


def test_an_export_that_a_kept_model_started_from_stays(tmp_path):
    export = f"{tmp_path}/stages/pipelines/p/stages/train/a/work/attempt-1/model"
    assert left(tmp_path, pretrained_in_use({"model": {"from": export}, "tokenizer": {"from": None}})) == WHOLE


def test_an_older_version_keeps_its_small_files_only(tmp_path):
    lineage = InUse.of([f"{tmp_path}/stages/pipelines/p/stages/train/{FILES[0]}"])
    assert left(tmp_path, lineage=lineage) == [FILES[0], FILES[2], FILES[5]]
