"""The stage's contract with the engine."""

import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from lakemill.errors import UsageError
from lakemill.indexed.plan import DataPlan
from lakemill.indexed.samples import Samples
from lakemill.storage import locate
from lakemill.storage.artifacts import Champion, Tokenized, Trained
from lakemill_training.data.planning import PLAN
from support import training_stage
from support.training_stage import stage

TRAIN = {"steps": 40, "checkpoint_every": 20, "reader": "cached"}


def test_checking_and_fingerprinting_import_nothing_heavy(tmp_path):
    program = (
        "import runpy, sys, pathlib; support = runpy.run_path(sys.argv[1]);"
        "support['stage'].identity(support['context'](pathlib.Path(sys.argv[2])));"
        "print([name for name in ('torch', 'transformers', 'mlflow') if name in sys.modules])"
    )
    command = [sys.executable, "-c", program, training_stage.__file__, tmp_path]
    assert subprocess.check_output(command, text=True) == "[]\n"


def test_the_fingerprint_follows_the_result_and_not_the_layout_or_the_paths(tmp_path):
    def identity(folder=tmp_path, **options):
        return stage.identity(training_stage.context(folder, **options))

    mechanics = {"micro_batch": 1, "recompute": True, "checkpoint_every": 3, "reader": "cached", "validate_every": 2}
    assert identity(tmp_path / "elsewhere", train=mechanics, parallel={"tensor": 2, "zero": 1}) == identity()
    changes = [{"train": {key: 0.5}} for key in ("lr", "dropout", "weight_decay", "grad_clip", "min_lr_ratio")]
    changes += [{"train": {key: 32}} for key in ("steps", "seq_len", "global_batch", "seed", "warmup_steps")]
    changes += [{"train": {"precision": "bf16"}}, {"model": {"layers": 3}}]
    changes += [{"sources": [{"name": "docs", "path": "lake", "weight": 2}]}]
    changes += [{"shards": [training_stage.write_shard(tmp_path / "more", training_stage.documents(61))]}]
    assert not [change for change in changes if identity(**change) == identity()]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    context = training_stage.context(folder, train=TRAIN)
    return folder, context, stage.run(context)


def their_loss(export, tokens):
    ids = torch.from_numpy(tokens)
    logits = AutoModelForCausalLM.from_pretrained(export)(ids[:, :-1].clamp(min=0)).logits
    return F.cross_entropy(logits.mT, ids[:, 1:], ignore_index=-1).item()


def stored_plan(context):
    return DataPlan.model_validate((context.work / PLAN).read_json())


def test_the_model_learns_and_transformers_finds_the_validation_loss_that_we_report(first):
    _, context, outcome = first
    trained = outcome.read(Trained)
    lines = training_stage.read_metrics(trained)
    assert lines[0]["loss"] > 5.4 and lines[-1]["val_loss"] < 3
    held_out = Samples([stored_plan(context).validation], 16, 0, locate).read(range(32), once=True)
    assert their_loss(trained.export, held_out) == pytest.approx(lines[-1]["val_loss"], abs=1e-4)


def test_a_retry_after_the_last_checkpoint_starts_no_rank_and_a_lost_export_is_not_reused(first, monkeypatch):
    folder, _, outcome = first
    monkeypatch.setattr("lakemill_training.launch.local.launch", None)
    context = training_stage.context(folder, train=TRAIN)
    again = stage.run(context)
    assert again.read(Trained).resumed_from == 40
    assert training_stage.read_metrics(again.read(Trained)) == training_stage.read_metrics(outcome.read(Trained))
    assert stage.reuse(context, again)
    (context.attempt / "model/model.safetensors").delete()
    assert not stage.reuse(context, again)


def champion(first):
    _, context, outcome = first
    data = context.upstream["tokenize"].read(Tokenized)
    return Champion(version=1, recipe={}, model_id="first", export=outcome.read(Trained).export, data=data)


def test_a_continued_run_starts_from_its_parents_weights_on_the_batch_that_its_stored_plan_gives(first):
    folder, parent = first[0], champion(first)
    shards = [training_stage.write_shard(folder / "grown", training_stage.documents(70))]
    context = training_stage.context(folder, shards, parent=parent, work="second", parallel={"tensor": 2})
    loss = training_stage.read_metrics(stage.run(context).read(Trained))[0]["loss"]
    plan = stored_plan(context)
    assert [stream.name for stream in plan.streams] == ["docs", "docs (replay)"]
    batch = Samples(plan.streams, plan.seq_len, plan.seed, locate).read(plan.samples(1))
    assert loss == pytest.approx(their_loss(parent.export, batch), abs=1e-4)


def test_a_parent_with_another_tokenizer_is_refused(first, tmp_path):
    export = shutil.copytree(champion(first).export, tmp_path / "export")
    (export / "tokenizer.json").write_text("{}")
    parent = champion(first).model_copy(update={"export": str(export)})
    with pytest.raises(UsageError, match="Version 1 has another tokenizer"):
        stage.run(training_stage.context(tmp_path, parent=parent))
