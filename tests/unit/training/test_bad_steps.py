"""Skipping a bad step, and telling it from a divergence, in the real loop."""

import json

import numpy as np
import pytest
import torch

from lakemill.errors import Interrupted, LakemillError
from lakemill.storage.artifacts import Tokenized
from lakemill_training.checkpoint.store import CheckpointStore
from lakemill_training.data.planning import make_plan
from lakemill_training.engine import loop
from lakemill_training.engine.job import Job
from lakemill_training.engine.trainer import Trainer
from lakemill_training.parallel.boxes import Box
from lakemill_training.parallel.mesh import Mesh
from support import dense, layouts, training_stage


class Run:
    """`factors` multiply the gradients of some steps."""

    def __init__(self, folder, monkeypatch, factors, **train):
        train = {"steps": 16, "micro_batch": 8, "checkpoint_every": 1, "keep_checkpoints": 99} | train
        context = training_stage.context(folder, train=train)
        plan, _ = make_plan(context, context.result(Tokenized), {})
        self.store, self.notes, self.step = CheckpointStore(context.work / "checkpoints", plan.content_id), [], 0
        self.job = Job(
            model=dense.tiny("qwen3", layers=1),
            train=context.config.train,
            parallel=layouts.layout(""),
            data=plan,
            checkpoints=self.store.root.uri,
        )

        def spoiled(trainer, step, tokens):
            losses, gradients = backward(trainer, step, tokens)
            return losses, [each.mul_(factors.get(step, 1)) for each in gradients]

        monkeypatch.setattr(Trainer, "backward", spoiled)

    def note(self, text):
        self.notes.append(text)

    def metrics(self, step, _):
        self.step = step

    def checkpoint(self, *_): ...

    def train(self, stop=None):
        job = self.job.model_copy(update={"resume": self.store.newest_verified()})
        loop.train(job, Mesh(layouts.CPU), torch.float64, self, lambda: self.step + 1 == stop)
        return self

    def state(self, step):
        saved = self.store.open(step)
        boxes = {name: box for file in saved.manifest.files for name, box in file.boxes.items()}
        return {name: saved.read(name, Box.whole(box.shape)) for name, box in boxes.items()}

    def skipped(self):
        lines = self.store.open(16).metrics().splitlines()
        return [
            line["step"]
            for line in (json.loads(each, parse_constant=pytest.fail) for each in lines)
            if "skipped" in line
        ]


backward = Trainer.backward


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e3])
def test_a_bad_step_changes_no_weight_or_moment_and_is_recorded(tmp_path, monkeypatch, optimizer, factor):
    run = Run(tmp_path, monkeypatch, {12: factor}, optimizer=optimizer, skip_grad_ratio=10).train()
    np.testing.assert_equal(run.state(12), run.state(11))
    assert not np.array_equal(run.state(13)["norm.weight"], run.state(12)["norm.weight"])
    assert run.skipped() == [12] and run.store.open(16).manifest.updates == 15
    assert [note.partition(":")[0] for note in run.notes] == ["Step 12 is skipped"]


def test_a_large_gradient_is_only_clipped_unless_the_config_asks(tmp_path, monkeypatch):
    assert Run(tmp_path, monkeypatch, {12: 1e3}).train().skipped() == []


def test_a_resumed_run_skips_and_counts_as_an_unbroken_one(tmp_path, monkeypatch):
    whole, parts = (Run(tmp_path / name, monkeypatch, {1: np.nan, 14: 1e3}, skip_grad_ratio=10) for name in "ab")
    with pytest.raises(Interrupted):
        parts.train(stop=13)
    np.testing.assert_equal(parts.train().state(16), whole.train().state(16))
    assert parts.skipped() == [1, 14]


def test_past_the_limit_the_run_ends_and_a_higher_limit_lets_it_go_on(tmp_path, monkeypatch):
    factors = dict.fromkeys([3, 7, 9], np.nan)
    with pytest.raises(LakemillError, match=r"diverged at step 9.* 3 bad steps since step 3.*max_skipped_steps is 2"):
        Run(tmp_path, monkeypatch, factors, max_skipped_steps=2).train()
    assert Run(tmp_path, monkeypatch, factors, max_skipped_steps=3).train().skipped() == [3, 7, 9]


@pytest.mark.parametrize(
    ("factors", "train", "step"),
    [({}, {"lr": 1e200, "warmup_steps": 0}, 2), ({1: np.nan, 2: np.nan}, {"steps": 2}, 2)],
    ids=["broken weights", "nothing learned"],
)
def test_what_skipping_cannot_mend_ends_the_run_at_once(tmp_path, monkeypatch, factors, train, step):
    with pytest.raises(LakemillError, match=f"diverged at step {step}:"):
        Run(tmp_path, monkeypatch, factors, **train).train()
