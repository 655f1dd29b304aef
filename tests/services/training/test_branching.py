"""Continuing from before the champion's decay: `trace` against the batches that ranks received. Tests run in order."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from typer.testing import CliRunner

import lakemill
import support
from lakemill.cli.main import app
from lakemill.indexed.doc_ids import ids_file, read_doc_ids
from lakemill.indexed.plan import DataPlan
from lakemill.lineage.steps import trace_steps
from lakemill.lineage.versions import Versions, recorded
from lakemill.providers.loading import name_documents
from lakemill.registry.registry import Registry
from lakemill.registry.restoring import inherit_erasures
from lakemill.registry.retraining import choose_start
from lakemill.storage.home import Home
from support.pipelines import paragraphs, write_documents, write_pipeline

BRANCH, SKIPPED, STEPS = 10, 4, {1: 20, 2: 6}


def cli(config, *arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "-c", str(config)], catch_exceptions=False).stdout


def registry(config, *overrides):
    return Registry(Home(lakemill.load_config(config, overrides)))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Version 1 skips a step. Version 2 branches from it, on another layout and more documents."""
    folder = tmp_path_factory.mktemp("branching")
    train = {"steps": STEPS[1], "global_batch": 4, "micro_batch": 2, "optimizer": "muon", "decay": "wsd"}
    settings = {"train": train | {"decay_share": 0.5}, "model": {"family": "qwen3"}, "retrain": {"mode": "continue"}}
    config = write_pipeline(folder, documents=80, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(support.__file__).parent / "recording"))
        for version, overrides in {1: [], 2: [f"train.steps={STEPS[2]}", "parallel.data=2"]}.items():
            (folder / f"batches-{version}").mkdir()
            patch.setenv("RECORD_BATCHES", str(folder / f"batches-{version}"))
            patch.setenv("NAN_AT_STEPS", str(SKIPPED) if version == 1 else "")
            (folder / f"summary-{version}").write_text(cli(config, "run", *(f"--set={each}" for each in overrides)))
            cli(config, "models", "promote", version)
            write_documents(folder / "lake" / "more.jsonl", paragraphs()[80:100])
    return config


@pytest.fixture(scope="module")
def records(config):
    return {version: recorded(registry(config), str(version))[1] for version in STEPS}


@pytest.fixture(scope="module")
def traces(config, records):
    home = registry(config).home
    return {v: trace_steps(home, records[v], list(range(1, steps + 1)), name_documents) for v, steps in STEPS.items()}


@pytest.fixture(scope="module")
def read(traces):
    """For each document and version, the steps that read it."""
    found = defaultdict(lambda: {1: [], 2: []})
    for version, theirs in traces.items():
        for trace in theirs:
            for document in trace.documents:
                found[document.doc_id][version].append(trace.step)
    return dict(found)


def test_every_received_batch_can_be_rebuilt_from_the_trace_and_the_lake(config, records, traces):
    data = records[1].tokenized
    rows = [json.loads(line) for file in (config.parent / "lake").iterdir() for line in file.read_text().splitlines()]
    tokenizer = Tokenizer.from_file(data.tokenizer)
    ids = {row["id"]: [*tokenizer.encode(row["text"]).ids, data.eod_id] for row in rows}
    for version, theirs in traces.items():
        for trace in theirs:
            batch = np.full((4, 33), -1)
            for document in trace.documents:
                for span in document.spans:
                    batch[span.sample, span.position :][: span.tokens] = ids[document.key][span.start :][: span.tokens]
            files = sorted((config.parent / f"batches-{version}").glob(f"{trace.step}-*"), key=lambda f: f.stem[-1])
            assert np.array_equal(np.concatenate(list(map(np.load, files))), batch)
            assert trace.skipped == ((version, trace.step) == (1, SKIPPED))


def test_the_skipped_step_and_the_branch_show_in_the_summary_and_in_trace(config):
    assert f"skipped 1 bad step(s), first step {SKIPPED}" in (config.parent / "summary-1").read_text()
    assert f"went on from step {BRANCH} of version 1" in (config.parent / "summary-2").read_text()
    assert f"after step {BRANCH} of version 1" in cli(config, "trace", "model", 2)
    step = json.loads(cli(config, "trace", "step", SKIPPED, "--model", 1, "--json"), parse_constant=pytest.fail)
    assert step["skipped"] and step["loss"] is None


def test_the_branch_takes_over_the_optimizer_at_its_full_rate(records):
    first = json.loads(Path(records[2].trained.metrics).read_text().splitlines()[0])
    manifest = json.loads(Path(records[2].trained.checkpoints[-1].uri, "manifest.json").read_text())
    assert first["lr"] == 0.01 and manifest["updates"] == BRANCH - 1 + STEPS[2]


def test_the_branch_starts_from_the_weights_before_the_decay(config, records):
    import torch

    from lakemill_training.models.huggingface.origin import Origin
    from support import dense

    model = Origin(place=records[1].trained.export).architecture(registry(config).home.locate)
    saved = load_file(f"{records[1].trained.before_decay.uri}/rank-00000.safetensors")
    ids = torch.from_numpy(np.concatenate([np.load(file) for file in (config.parent / "batches-2").glob("1-*")]))
    logits = dense.logits(model, {name: torch.from_numpy(each).double() for name, each in saved.items()}, ids[:, :-1])
    first = json.loads(Path(records[2].trained.metrics).read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:]).item(), abs=1e-4)


def test_a_branch_inherits_only_the_steps_before_it(config, read):
    versions = Versions(registry(config))
    for doc_id, steps in read.items():
        inherited = [1] if any(step <= BRANCH for step in steps[1]) else []
        expected = [(1, steps[1], [])] * bool(steps[1]) + [(2, steps[2], inherited)] * bool(steps[2] or inherited)
        found = versions.readers([doc_id]).models
        assert [(each.version, each.steps, each.inherited_from) for each in found] == expected


def test_only_what_was_read_before_the_branch_is_replayed(config, records, read):
    home, replayed = registry(config).home, set()
    sizes = {shard.prefix: shard.documents for shard in records[2].tokenized.shards}
    plan = DataPlan.model_validate_json(Path(records[2].trained.data_plan).read_bytes())
    for part in next(stream for stream in plan.streams if stream.is_replay).parts:
        ids = read_doc_ids(ids_file(home, part.prefix), sizes[part.prefix])
        replayed |= {ids[number : number + 1].tobytes().hex() for number in np.load(part.selection)}
    assert replayed == {doc_id for doc_id, steps in read.items() if any(step <= BRANCH for step in steps[1])}


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("train.optimizer=adamw", "holds the state of muon, and train.optimizer is adamw"),
        ("retrain.from_before_decay=false", None),
        ("train.decay=cosine", None),
    ],
)
def test_otherwise_a_run_continues_from_the_final_weights(config, tmp_path, override, reason):
    opened = registry(config, override)
    prepared = choose_start(opened, opened.home.locate(str(tmp_path)))
    assert prepared.continues and prepared.parent.branch is None
    assert reason in prepared.no_branch if reason else prepared.no_branch is None


def test_erasing_what_only_the_decay_read_spares_the_branch(config, read):
    doc_id = next(key for key, steps in read.items() if not steps[2] and min(steps[1]) > BRANCH)
    cli(config, "erase", "--doc", doc_id, "--yes")
    inherit_erasures(opened := registry(config))
    assert {version.number: version.erased for version in opened.versions()} == {1: True, 2: False}


def test_gc_keeps_the_champions_checkpoint_from_before_its_decay(config, tmp_path):
    cli(config, "gc", "--set=keep.versions=1")
    opened = registry(config)
    assert choose_start(opened, opened.home.locate(str(tmp_path))).parent.branch.step == STEPS[2] // 2
    assert CliRunner().invoke(app, ["verify", "-c", str(config)]).exit_code == 0
