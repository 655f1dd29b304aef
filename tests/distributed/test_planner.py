"""`lakemill plan` against real ranks, its shortcuts against the long way, and its answers against further plans."""

import json
import logging
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import typer
from typer.testing import CliRunner

from lakemill import load_config
from lakemill.cli.plan import plan
from lakemill.errors import UsageError
from lakemill_training.engine.trainer import Trainer
from lakemill_training.parallel.mesh import Mesh
from lakemill_training.planner import tracing
from lakemill_training.planner.estimate import estimate
from lakemill_training.planner.report import make_report
from lakemill_training.planner.workload import Workload
from lakemill_training.stages import preflight
from support import dense, layouts, training_stage
from support.allocations import peak_allocated
from support.ranks import on_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
SHAPE = {"vocab": 1000, "positions": 256, "layers": 2, "hidden": 128, "head_dim": 16, "ffn_hidden": 384}
REAL = {
    "tensor=2 sequence": "gpt2",
    "context=2 zero=1": "llama",
    "pipeline=2": "llama",
    "data=2 zero=3": "gpt2",
    "tensor=2": "qwen3",
}


def workload(text):
    parallel = layouts.layout(text)
    train = layouts.settings(seq_len=256, global_batch=4, recompute=parallel.sequence)
    train = train.model_copy(update={"optimizer": "muon"}) if REAL[text] == "qwen3" else train
    return Workload(dense.tiny(REAL[text], **SHAPE), train, parallel, 4)


def real_peaks():
    def run(work):
        trainer = Trainer(work.model, work.train, work.parallel, Mesh.build(work.parallel, layouts.CPU), torch.float32)
        trainer.optimizer.load(weights)
        trainer.step(1, dense.batch(work.model, work.train, 1)[trainer.samples(1)])

    found = {}
    for text in REAL:
        weights = dense.Weights(workload(text).model)
        found[text] = peak_allocated(lambda text=text: run(workload(text)))
    return found


@cache
def measured():
    return on_ranks(2, real_peaks)


@cache
def traced(text):
    return [tracing.trace(workload(text), each) for each in workload(text).representative_stages()]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads glibc's count of the bytes in use")
@pytest.mark.parametrize("text", REAL)
def test_a_trace_is_within_15_percent_of_the_peak_of_real_ranks(text):
    for footprint in traced(text):
        assert footprint.peak == pytest.approx(measured()[footprint.stage][text], rel=0.15)
    assert not dist.is_initialized()


@pytest.mark.parametrize("text", REAL)
def test_the_estimate_follows_the_trace(text):
    for footprint in traced(text):
        guess = estimate(workload(text), footprint.stage)
        assert guess.peak == pytest.approx(footprint.peak, rel=0.15)
        assert guess.sent == pytest.approx(footprint.sent, rel=0.25)


def test_state_and_traffic_are_those_of_the_zero_paper():
    (footprint,), size = traced("context=2 zero=1"), 4 * workload("context=2 zero=1").model.parameters
    assert (footprint.parameters, footprint.gradients, footprint.optimizer) == (size, size, 3 * size // 2)
    assert footprint.sent["replicas"] == size  # half of the gradients go out, and half of the weights


@pytest.mark.parametrize(("layers", "micro_batches", "text"), [(8, 1, "tensor=2 sequence"), (2, 8, "pipeline=2")])
def test_extending_small_steps_gives_what_the_whole_step_gives(monkeypatch, layers, micro_batches, text):
    train = layouts.settings(seq_len=256, global_batch=micro_batches, micro_batch=1)
    work = Workload(dense.tiny("gpt2", **SHAPE | {"layers": layers}), train, layouts.layout(text), 2)
    extended = tracing.trace(work, 0)
    monkeypatch.setattr(tracing, "_extended", lambda measure, wanted, _few: measure(wanted))
    whole = tracing.trace(work, 0)
    assert extended.sent == whole.sent
    assert extended.peak == pytest.approx(whole.peak, rel=1e-3)


def test_the_33b_example_fits_in_40_gib_at_300_000_tokens():
    config = load_config(EXAMPLES / "gpt-33b-32-gpus.yaml")
    report = make_report(config).model_dump()
    assert config.train.seq_len == 300_000 and report["parameters"] > 33e9
    assert report["peak_gib_per_rank"] < 40
    # The position table, a twentieth of the model, is split like the rest.
    assert report["stages"][0]["memory_gib"]["parameters"] * 2**30 < 1.01 * 2 * report["parameters"] / 32
    assert [(seat["node"], seat["gpu"]) for seat in report["ranks"]] == [divmod(rank, 8) for rank in range(32)]


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.yaml")), ids=lambda file: file.stem)
def test_prepare_accepts_the_examples(file):
    preflight.check(load_config(file))


@pytest.fixture
def command(tmp_path):
    """`lakemill plan` on a pipeline whose lake does not exist."""
    config = {"name": "tiny", "sources": [{"name": "docs", "path": "lake"}], "model": {"layers": 1}}
    (tmp_path / "lakemill.yaml").write_text(json.dumps(config | {"train": {"global_batch": 2, "micro_batch": 2}}))
    app = typer.Typer()
    app.command()(plan)

    def call(*arguments):
        result = CliRunner().invoke(app, ["-c", f"{tmp_path}/lakemill.yaml", *arguments], catch_exceptions=False)
        assert [path.name for path in tmp_path.iterdir()] == ["lakemill.yaml"]
        return result.stdout

    return call


def test_the_longest_sequence_fits_and_one_a_quarter_longer_does_not(command):
    hardware = ("--gpus", "2", "--gpu-memory", "0.5")
    text = command(*hardware)
    assert "It fits" in text and "fastest first" in text
    flags = text.splitlines()[-1].split()
    length = int(flags[1].removeprefix("train.seq_len="))
    peaks = [
        json.loads(command(*flags, "--set", "train.device=cuda", "--set", f"train.seq_len={each}", "--json"))
        for each in (length, length // 4 * 5)
    ]
    assert peaks[0]["peak_gib_per_rank"] <= 0.9 * 0.5 < peaks[1]["peak_gib_per_rank"]


def test_too_little_memory_fits_nothing(command):
    report = json.loads(command("--gpus", "2", "--gpu-memory", "0.001", "--json"))
    assert (report["fits"], report["layouts"], report["longest_sequence"]) == (False, [], None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", "7"], "No layout splits 4 heads, 1 layers and a batch of 2 among exactly 7 GPUs"),
        (["--gpu-memory", "0"], "--gpu-memory is 0"),
        (["--gpu-memory", "nan"], "--gpu-memory is nan"),
        (["--set", "parallel.tensor=3"], "Use 2 or 4"),
    ],
)
def test_what_cannot_be_planned_is_refused(command, arguments, message):
    with pytest.raises(UsageError, match=message):
        command(*arguments)


def test_prepare_warns_only_of_a_run_that_will_not_fit(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lakemill_training"), "propagate", True)
    training_stage.context(tmp_path)
    assert "out of memory" not in caplog.text
    training_stage.context(tmp_path, model={"layers": 400, "hidden": 16384, "heads": 128})
    assert "Training will probably run out of memory" in caplog.text


def test_the_warning_imports_no_torch():
    program = "import sys, lakemill_training.planner.warning; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
