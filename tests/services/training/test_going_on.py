"""The `train` stage going on from an earlier run's checkpoint: to lengthen it, or after it diverged."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import support
from lakemill.errors import LakemillError, UsageError
from lakemill.lineage.losses import SampleLosses
from lakemill.storage import locate
from lakemill.storage.artifacts import Tokenized, Trained
from lakemill.storage.hashing import digest
from lakemill_training.checkpoint.store import CheckpointStore
from lakemill_training.data.planning import make_plan
from lakemill_training.stages import going_on
from support import training_stage
from support.training_stage import read_metrics, stage

MODEL = {"family": "qwen3", "layers": 2, "hidden": 32, "heads": 4}
WSD = {"steps": 40, "decay": "wsd", "optimizer": "muon", "lr": 0.01, "micro_batch": 4, "checkpoint_every": 5}


def context(folder, train, **sections):
    """As the engine makes it: with a work folder for each fingerprint."""
    sections = {"model": MODEL, "train": WSD | train} | sections
    fingerprint = digest(stage.identity(training_stage.context(folder, **sections)))
    return training_stage.context(folder, work=f"train/{fingerprint}/work", **sections)


def train(folder, train, **sections):
    return stage.run(context(folder, train, **sections)).read(Trained)


def begin(attempt):
    """How a run would begin, and from which checkpoint. It takes no step."""
    plan, _ = make_plan(attempt, attempt.result(Tokenized), {})
    store = CheckpointStore(attempt.work / "checkpoints", plan.content_id)
    course = going_on.begin(attempt, going_on.own_course(attempt, stage.identity(attempt), plan), store)
    return course, store.newest_verified()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forty")
    return folder, train(folder, {})


@pytest.fixture
def forty(original, tmp_path):
    """A home with a finished run of 40 steps."""
    theirs, ours = (context(folder, {}).home.stages for folder in (original[0], tmp_path))
    shutil.copytree(theirs.fetch(), ours.uri)
    return tmp_path


def test_the_checkpoint_before_the_decay_outlives_the_keep_rule(original):
    assert [each.step for each in original[1].checkpoints] == [28, 35, 40]
    assert original[1].before_decay == original[1].checkpoints[0]


def test_a_run_lengthened_on_another_layout_equals_an_unbroken_one_with_the_same_warm_up(forty):
    longer = train(forty, {"steps": 60}, parallel={"tensor": 2})
    unbroken = train(forty / "elsewhere", {"steps": 60, "warmup_steps": 4})
    assert (longer.resumed_from, longer.before_decay.step, unbroken.resumed_from) == (28, 42, None)
    assert "from step 28 of an earlier run of 40 steps" in longer.start and not longer.warnings
    for key, tolerance in {"step": 0, "lr": 0, "loss": 1e-4}.items():
        found, expected = ([line[key] for line in read_metrics(each)] for each in (longer, unbroken))
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)
    found, expected = (load_file(f"{each.export}/model.safetensors") for each in (longer, unbroken))
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-4, err_msg=name)
    for step in (1, 28, 29, 60):
        found, expected = (SampleLosses(locate(each.sample_losses)).of(step) for each in (longer, unbroken))
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "sections", "cause"),
    [
        ({}, {"model": MODEL | {"layers": 1}}, "model.layers"),
        ({"optimizer": "adamw"}, {}, "train.optimizer"),
        ({"lr": 0.001, "seed": 1}, {}, "train.lr, train.seed"),
        ({}, {"shards": 50}, "the documents"),
    ],
)
def test_a_longer_run_in_which_more_has_changed_starts_afresh_and_says_why(forty, settings, sections, cause):
    if "shards" in sections:
        sections = {"shards": [training_stage.write_shard(forty / "other", training_stage.documents(50))]}
    course, step = begin(context(forty, {"steps": 60} | settings, **sections))
    assert step is None and course.start is None
    assert course.warnings == [
        f"Training starts from step 0, and does not go on from the run of 40 steps: what changed since is {cause}."
    ]


def test_a_damaged_checkpoint_is_not_gone_on_from(forty):
    next(forty.glob("home/**/step-00000028/rank-00000.safetensors")).write_bytes(b"")
    course, step = begin(context(forty, {"steps": 60}))
    assert step is None and "no checkpoint left from before its decay" in course.warnings[0]


def test_a_forced_run_or_one_at_another_rate_starts_afresh_without_a_word(forty):
    for attempt in (replace(context(forty, {"steps": 60}), forced=True), context(forty, {"lr": 0.001})):
        course, step = begin(attempt)
        assert (step, course.start, course.warnings) == (None, None, [])


def test_a_step_can_be_named_and_one_without_a_checkpoint_is_refused(forty):
    with pytest.raises(UsageError, match="Use one of: 28, 35, 40"):
        begin(context(forty, {"lr": 0.001, "from_step": 30}))
    course, step = begin(context(forty, {"lr": 0.001, "from_step": 35}))
    assert step == 35 and "at train.lr 0.01" in course.start


def test_after_a_divergence_a_lower_rate_goes_on_from_before_the_trouble(tmp_path, monkeypatch):
    settings = {"steps": 20, "decay": "constant", "warmup_steps": 0, "keep_checkpoints": 3}
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(support.__file__).parent / "recording"))
        patch.setenv("RECORD_BATCHES", str(tmp_path))
        patch.setenv("NAN_AT_STEPS", "11 12 13 14 15 16")
        with pytest.raises(LakemillError, match=r"diverged at step 12.*Lower train.lr.*checkpoint of step 5\."):
            train(tmp_path, settings | {"max_skipped_steps": 1}, parallel={"data": 2})
    lower = train(tmp_path, settings | {"lr": 0.002})
    assert lower.resumed_from == 5 and "at train.lr 0.01, which diverged" in lower.start
    assert [line["lr"] for line in read_metrics(lower)] == [0.01] * 5 + [0.002] * 15


@pytest.mark.parametrize(("last_share", "step"), [(0.3, 28), (0.5, None)])
def test_a_longer_run_goes_on_only_from_before_the_phase_that_it_moves(tmp_path, last_share, step):
    phases = {"phases": [{"share": 1 - last_share}, {"share": last_share}]}
    train(tmp_path, phases)
    course, found = begin(context(tmp_path, phases | {"steps": 60}))
    assert found == step and ("its second phase" in "".join(course.warnings)) == (step is None)
