"""MLflow's view of a run that was interrupted, of one that could not reach it, and of one that lost its replies."""

import subprocess
import sys
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import lakemill
from lakemill.pipeline.engine import begin_run, run_stage
from lakemill.pipeline.graph import stage_named, stages_until
from lakemill.registry.history import ChampionHistory
from lakemill.registry.training_run import Provenance, TrainingRun
from lakemill.storage.artifacts import Checkpoint
from lakemill_serving.release.packaging import log_model
from support.lineage import add_model, open_registry
from support.lossy_proxy import lossy_proxy
from support.pipelines import mlflow_client, write_pipeline
from support.processes import LAKEMILL, free_port, kill_tree, server, wait_for

STEPS = 400


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_pipeline(tmp_path_factory.mktemp("tracking"), 100)


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    """A server's URL, and a function that starts it. It is slow to start, so it then stays up."""
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    options = ["--host=127.0.0.1", f"--port={port}", "--workers=1", f"--backend-store-uri=sqlite:///{folder}/db"]
    command = [sys.executable, "-m", "mlflow", "server", *options]
    with ExitStack() as stack:
        start = cache(lambda: stack.enter_context(server(command, port, folder / "log", cwd=folder)))
        yield f"http://127.0.0.1:{port}", start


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


def test_training_outlives_an_absent_mlflow_server_and_its_metrics_arrive_later(config, mlflow_server):
    uri, start = mlflow_server
    run = prepared(config, "absent", f"mlflow.tracking_uri={uri}")
    for name in ("train", "evaluate"):
        run_stage(run, stage_named(name))
    with pytest.raises(lakemill.LakemillError, match="does not answer"):
        run_stage(run, stage_named("register"))

    start()
    for name in ("register", "promote"):
        run_stage(run, stage_named(name))
    assert steps(MlflowClient(uri, uri)) == list(range(1, 21))
    from lakemill_serving.loading import load_model

    assert load_model("champion", run.home.config).version == 1


@pytest.fixture
def lossy(mlflow_server, tmp_path):
    """A proxy, a registry behind it, and a client that goes straight to the server."""
    uri, start = mlflow_server
    start()
    with lossy_proxy(uri) as proxy:
        name = f"lossy-{time.time_ns()}"
        yield proxy, open_registry(tmp_path, name, mlflow={"tracking_uri": proxy.url}), MlflowClient(uri, uri)


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    return add_model(open_registry(tmp_path_factory.mktemp("record"), "made-up"), "ab", champion=False)


def tracked(registry, record, model_id="m1"):
    return TrainingRun(registry.connection, Provenance(model_id, "run", None, record.curated, record.tokenized))


def add(registry, run, model_id="m1"):
    return registry.add(f"{run.artifact_uri}/model", run.id, {"lakemill.model_id": model_id}, "a card").number


def numbers(client, registry):
    return sorted(int(each.version) for each in client.search_model_versions(f"name = '{registry.name}'"))


@pytest.mark.parametrize("fault", ["drop", "500"])
def test_losing_the_first_reply_to_every_request_doubles_nothing_and_fails_nothing(lossy, record, fault):
    (proxy, registry, client), seen = lossy, set()

    def first_time(request, body):
        if (request, body) in seen:
            return seen.remove((request, body))
        return seen.add((request, body)) or fault

    proxy.choose = first_time
    run = tracked(registry, record)
    run.log_metrics((step, {"loss": 1 / step}) for step in range(1, 1201))
    run.log_checkpoints([Checkpoint(step=1, uri="a"), Checkpoint(step=2, uri="b")])
    run.log_checkpoints([Checkpoint(step=2, uri="b")], only=True)
    run.set_status("FINISHED")
    log_model(registry.connection, run.id, Path(record.trained.export))
    assert [add(registry, run, model_id) for model_id in ("m1", "m2", "m3", "m3")] == [1, 2, 3, 3]
    registry.set_alias("challenger", 3)
    registry.annotate(2, {"erased": "an-erasure"})
    registry.clear_erased(registry.resolve("2"))
    with ChampionHistory.locked(registry) as history:
        for number in (1, 2, 3):
            history.promote(number, "good")
        history.rollback("bad")
    with registry.weights(registry.resolve("champion")) as folder:
        assert (folder / "config.json").read_text() == "{}"

    [stored] = client.search_runs([client.get_experiment_by_name(registry.name).experiment_id])
    assert sorted(point.step for point in client.get_metric_history(run.id, "loss")) == list(range(1, 1201))
    assert [key for key in stored.data.tags if key.startswith("checkpoint.")] == ["checkpoint.2"]
    assert (stored.info.status, len(stored.inputs.dataset_inputs)) == ("FINISHED", 2)
    assert (numbers(client, registry), client.get_registered_model(registry.name).aliases) == (
        [1, 2, 3],
        {"champion": "2"},
    )
    assert "rolled_back" in client.get_model_version(registry.name, "3").tags
    assert [event.version for event in ChampionHistory(registry).events] == [1, 2, 3, 2]
    created = {request.rsplit("/", 2)[1] for request in proxy.spoiled if request.endswith("/create")}
    assert created == {"experiments", "runs", "registered-models", "model-versions"}


def test_with_every_reply_lost_metrics_arrive_once_and_a_rollback_happens_once(lossy, record):
    proxy, registry, client = lossy
    run = tracked(registry, record)
    proxy.lose("log-batch", "drop", times=100)
    with pytest.raises(lakemill.LakemillError, match="does not answer"):
        run.log_metrics((step, {"loss": 1}) for step in range(1500))  # the first batch of two arrives
    proxy.lose("", None, 0)
    run.log_metrics((step, {"loss": 1}) for step in range(1500))
    assert sorted(point.step for point in client.get_metric_history(run.id, "loss")) == list(range(1500))

    proxy.lose("POST .*(alias|set-tag|create)", "500", times=100)
    with ChampionHistory.locked(registry) as history:
        for model_id in ("m1", "m2"):
            history.promote(add(registry, run, model_id), "good")
        history.rollback("bad")
    assert (numbers(client, registry), client.get_registered_model(registry.name).aliases) == (
        [1, 2],
        {"champion": "1"},
    )
    assert [event.version for event in ChampionHistory(registry).events] == [1, 2, 1]


def test_a_version_from_a_request_that_took_effect_late_is_removed(lossy, record):
    proxy, registry, client = lossy
    run = tracked(registry, record)
    source, tags = f"{run.artifact_uri}/model", {"lakemill.model_id": "m1"}
    late = lambda: client.create_model_version(registry.name, source, run.id, tags=tags)  # noqa: E731
    proxy.lose("model-versions/create", "drop", meanwhile=late)
    assert (add(registry, run), numbers(client, registry)) == (1, [1])
