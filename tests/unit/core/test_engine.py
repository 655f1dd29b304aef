"""The engine's own behaviour, with small stages in place of the real ones. tests/e2e runs the real ones."""

import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import lakemill
from lakemill import extras
from lakemill.pipeline import engine
from lakemill.pipeline.engine import begin_run, rejoin_run, run_stage
from lakemill.pipeline.graph import STAGES, stage_named
from lakemill.pipeline.runs import Run
from lakemill.pipeline.stage import CachedStage, Stage
from lakemill.providers.loading import load_etl
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome


class Stages:
    """Makes a small stage for each entry of the graph, and watches them."""

    def __init__(self):
        self.contexts, self.failure, self.whole, self.reason_to_skip = [], None, True, None
        self.meanwhile = lambda name: None

    def load(self, spec):
        watcher = self

        class Small(CachedStage if spec.cached else Stage):
            version = 1

            def run(self, context):
                watcher.contexts.append((spec.name, context))
                (context.attempt / "result").write_bytes(b"x")
                watcher.meanwhile(spec.name)
                if watcher.failure and spec.name == "curate":
                    raise watcher.failure
                return Outcome(outputs={"folder": context.attempt.uri}, idle=spec.role == "ingest")

            def identity(self, context):
                return {"curate": context.config.curate.hashed()}

            def reuse(self, context, outcome):
                return watcher.whole

            def reason_to_skip(self, context):
                return watcher.reason_to_skip

            def outputs_when_skipped(self, context):
                return {"skipped": spec.name}

        return Small()


@pytest.fixture
def stages(monkeypatch):
    stages = Stages()
    monkeypatch.setattr(engine, "load_stage", stages.load)
    return stages


@pytest.fixture
def config(tmp_path):
    (tmp_path / "p.yaml").write_text("name: p\nsources: [{name: docs, path: lake}]\nairflow: {password: hunter-2}")
    return lambda *overrides: lakemill.load_config(tmp_path / "p.yaml", overrides)


def curate(config, **options):
    return lakemill.run(config, until="curate", **options).stages["curate"]


def test_a_cached_stage_repeats_its_outputs_and_a_miss_says_what_changed(stages, config, caplog):
    first = curate(config())
    with caplog.at_level("INFO", "lakemill"):
        assert curate(config("curate.dedup=none")).status == "ran"
    assert "changed: curate.dedup" in caplog.text
    again = lakemill.run(config(), until="curate")
    assert (again.status, again.stages["curate"].status) == ("up_to_date", "cached")
    assert again.stages["curate"].outputs == first.outputs


def test_forced_work_replaces_the_cached_result_and_leaves_the_old_files(stages, config):
    first, forced = curate(config()), curate(config(), force=["curate"])
    assert forced.status == "ran"
    assert curate(config()).outputs == forced.outputs != first.outputs
    assert Path(first.outputs["folder"], "result").exists()


def test_a_result_that_is_no_longer_whole_is_made_again(stages, config):
    curate(config())
    stages.whole = False
    assert curate(config()).status == "ran"


def test_any_stage_can_stop_the_ones_after_it_unless_it_is_forced(stages, config):
    stages.reason_to_skip = "too early"
    result = lakemill.run(config())
    assert result.status == "up_to_date"
    for name in ("curate", "train", "promote"):
        assert result.stages[name].outputs == {"reason": "too early", "skipped": name}
    assert [name for name, _ in stages.contexts] == ["prepare", "ingest_lake", "ingest_stream"]
    assert curate(config(), force=["curate"]).status == "ran"


def test_a_full_disk_is_named_and_a_retry_shares_the_work_folder(stages, config):
    stages.failure = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(lakemill.LakemillError, match="disk is full"):
        curate(config())
    assert Run.newest_first(Home(config()))[0].result().status == "failed"
    stages.failure = None
    assert curate(config()).status == "ran"
    failed, retried = (context for name, context in stages.contexts if name == "curate")
    assert failed.work == retried.work
    assert not failed.attempt.exists()


def test_later_stages_use_the_pinned_config_and_no_secret_is_stored(stages, config, tmp_path):
    run_stage(begin_run(config("train.steps=7"), "r"), stage_named("prepare"))
    stages.failure = RuntimeError("login with hunter-2 failed")
    for name in ("ingest_lake", "ingest_stream"):
        run_stage(rejoin_run(config("train.steps=9"), "r"), stage_named(name))
    with pytest.raises(lakemill.LakemillError, match="login with <hidden> failed"):
        run_stage(rejoin_run(config(), "r"), stage_named("curate"))
    seen = stages.contexts[-1][1].config
    assert (seen.train.steps, seen.airflow.password) == (7, "hunter-2")
    assert not [
        path for path in (tmp_path / ".lakemill").rglob("*.*") if path.is_file() and b"hunter" in path.read_bytes()
    ]


def test_a_stage_refuses_to_run_before_the_ones_it_needs(stages, config):
    with pytest.raises(lakemill.UsageError, match='no run "r"'):
        rejoin_run(config(), "r")
    run_stage(begin_run(config(), "r"), stage_named("prepare"))
    with pytest.raises(lakemill.UsageError, match="curate needs ingest_lake"):
        run_stage(rejoin_run(config(), "r"), stage_named("curate"))


def test_any_run_id_stays_text_and_stays_inside_home(stages, config, tmp_path):
    ids = ["../../../x", "..", "/etc/x", "a;b", "a:b", "a+b", "A+B", "$(touch x)", "{{ ds }}", "é" * 400, "-r"]
    for run_id in ids:
        run_stage(begin_run(config(), run_id), stage_named("prepare"))
    runs = Run.newest_first(Home(config()))
    assert [run.spec.run_id for run in runs] == ids[::-1]
    assert {Path(run.folder.uri).resolve().parent for run in runs} == {tmp_path / ".lakemill/pipelines/p/runs"}
    assert {path.name for path in tmp_path.iterdir()} == {"p.yaml", ".lakemill"}


def test_a_missing_extra_is_one_line_that_names_it(monkeypatch):
    monkeypatch.setitem(extras.EXTRAS, "etl", ("a_module_that_is_not_installed",))
    with pytest.raises(lakemill.UsageError, match=r'^[^\n]*"etl" extra[^\n]*pip install[^\n]*$'):
        load_etl()


@pytest.mark.parametrize("failure", [None, OSError("woke to a broken world")])
def test_a_stalled_attempt_leaves_its_retrys_record_and_result_alone(stages, config, failure):
    run, spec, retries = begin_run(config(), "r", "curate"), stage_named("curate"), []
    for earlier in run.planned[:-1]:
        run_stage(run, earlier)

    def stall(_):
        stages.meanwhile = lambda name: None
        Path(run.home.lease_file("curate").uri).write_text("expired")
        with ThreadPoolExecutor(1) as pool:
            retries.append(pool.submit(run_stage, run, spec).result())
        stages.failure = failure

    stages.meanwhile = stall
    with pytest.raises(lakemill.LakemillError, match="another run took over"):
        run_stage(run, spec)
    assert run.records()["curate"] == retries[0] and run.result().status == "succeeded"
    folder = retries[0].outcome.outputs["folder"]
    assert Path(folder, "result").exists() and curate(config()).outputs["folder"] == folder


@pytest.mark.parametrize("name", [stage.name for stage in STAGES[:-1]])
def test_a_run_that_lost_a_stages_record_names_it_and_is_not_taken_for_unfinished(stages, config, name):
    run = Run.open(Home.open(config()), lakemill.run(config()).run_id)
    (file := Path(run.folder.uri, "stages", f"{name}.json")).unlink()
    result = run.result()
    assert (result.status, result.error) == ("failed", f"{file} is missing. Run `lakemill repair`.")


def test_a_stage_that_ends_before_its_sibling_begins_leaves_no_record_missing(stages, config):
    run = begin_run(config(), "r")
    for name in ("prepare", "ingest_stream"):
        run_stage(run, stage_named(name))
    assert (run.result().status, list(run.records())) == ("unfinished", ["prepare", "ingest_stream"])
