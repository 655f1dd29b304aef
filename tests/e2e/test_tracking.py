"""MLflow's view of a run that was interrupted, and of one that could not reach it."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import lakemill
from lakemill.engine import begin_run, run_stage
from lakemill.graph import stage_named, stages_until
from support.pipelines import mlflow_client, write_pipeline
from support.processes import LAKEMILL, free_port, kill_tree, server, wait_for

STEPS = 400


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_pipeline(tmp_path_factory.mktemp("tracking"), 100)


def prepared(config, run_id, *overrides):
    run = begin_run(lakemill.load_config(config, overrides), run_id)
    for stage in stages_until("tokenize"):
        run_stage(run, stage)
    return run


def runs(client):
    experiment = client.get_experiment_by_name("small")
    return client.search_runs([experiment.experiment_id]) if experiment else []


def steps(client):
    return sorted(metric.step for run in runs(client) for metric in client.get_metric_history(run.info.run_id, "loss"))


def last_checkpoint(work):
    return max((int(file.parent.name[-8:]) for file in work.glob("checkpoints/*/manifest.json")), default=0)


def advance(processes, seconds):
    """Let processes run for a moment, and leave them frozen."""
    for process in processes:
        process.resume()
    time.sleep(seconds)
    for process in processes:
        process.suspend()


def test_a_killed_training_and_a_retried_register_give_one_run_one_value_a_step_and_one_version(config):
    shape = ["train.global_batch=4", "train.micro_batch=4"]
    run = prepared(config, "r", f"train.steps={STEPS}", "train.checkpoint_every=100", *shape)
    training = subprocess.Popen([LAKEMILL, "stage", "train", "--run-id=r", "-c", config])
    try:
        work = Path(wait_for(lambda: getattr(run.records().get("train"), "work", None), "training"))
        wait_for(lambda: last_checkpoint(work), "a checkpoint", pause=0.005)
        ranks = psutil.Process(training.pid).children(recursive=True)
        advance(ranks, 0)
        wait_for(Path(config.parent, ".lakemill/mlflow/mlflow.db").exists, "the database")
        client = mlflow_client(config)
        # The ranks creep on until MLflow holds steps that the last checkpoint does not.
        wait_for(lambda: len(steps(client)) > last_checkpoint(work) or advance(ranks, 0.03), "later steps", pause=1)
    finally:
        kill_tree(training)
    assert run.result().status == "failed"

    saved = last_checkpoint(work)
    assert run_stage(run, stage_named("train")).outcome.outputs["resumed_from"] == saved < STEPS
    for name in ("evaluate", "register", "register"):
        run_stage(run, stage_named(name))
    assert (len(runs(client)), steps(client)) == (1, list(range(1, STEPS + 1)))
    assert len(client.search_model_versions()) == 1


def test_training_outlives_an_absent_mlflow_server_and_its_metrics_arrive_later(config, tmp_path):
    port = free_port()
    uri = f"http://127.0.0.1:{port}"
    run = prepared(config, "absent", f"mlflow.tracking_uri={uri}")
    for name in ("train", "evaluate"):
        run_stage(run, stage_named(name))
    with pytest.raises(lakemill.LakemillError, match="does not answer"):
        run_stage(run, stage_named("register"))

    options = ["--host=127.0.0.1", f"--port={port}", "--workers=1", f"--backend-store-uri=sqlite:///{tmp_path}/db"]
    with server([sys.executable, "-m", "mlflow", "server", *options], port, tmp_path / "log", cwd=tmp_path):
        for name in ("register", "promote"):
            run_stage(run, stage_named(name))
        assert steps(MlflowClient(uri, uri)) == list(range(1, 21))
        from lakemill_serving.loading import load_model

        assert load_model("champion", run.home.config).version == 1
