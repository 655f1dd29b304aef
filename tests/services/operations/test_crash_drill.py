"""Kill a run in every stage, race two runs, fill the disk: each must end where an undisturbed run does.

LAKEMILL_DRILL_SEEDS=N repeats the kills with N seeds.
"""

import hashlib
import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from lakemill.pipeline.graph import STAGES
from support.pipelines import mlflow_client, paragraphs, stage_record, write_pipeline
from support.processes import LAKEMILL, lakemill_json, wait_for

SEEDS = range(int(os.environ.get("LAKEMILL_DRILL_SEEDS", "1")))


def pipeline(folder):
    config = write_pipeline(folder, 100)
    (folder / "lake" / "untidy.jsonl").write_text(json.dumps({"text": paragraphs()[0]}) + "\n{broken\n")
    return config


def state(config, result):
    """All that a run leaves, read without lakemill, with the lake's place taken out."""
    catalog = SqlCatalog("lakemill", uri=f"sqlite:///{config.parent}/.lakemill/catalog.db")
    found = {}
    for name in ("raw", "rejects", "curated", "dropped"):
        rows = catalog.load_table(f"small.{name}").scan().to_arrow().to_pylist()
        kept = ("doc_id", "key", "origin", "text", "source", "split", "reason")
        found[name] = sorted(json.dumps([row.get(key) for key in kept]).replace(str(config.parent), "") for row in rows)
    outputs = {name: stage["outputs"] for name, stage in result["stages"].items()}
    files = [shard["prefix"] + ending for shard in outputs["tokenize"]["shards"] for ending in (".bin", ".idx", ".ids")]
    found["shards"] = [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files]
    client = mlflow_client(config)
    [run] = client.search_runs([client.get_experiment_by_name("small").experiment_id])
    found["losses"] = sorted(
        (metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "loss")
    )
    found["versions"] = [int(version.version) for version in client.search_model_versions()]
    found["champion"] = int(client.get_model_version_by_alias("small", "champion").version)
    return found


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    config = pipeline(tmp_path_factory.mktemp("undisturbed"))
    result = lakemill_json("run", "-c", config)
    expected = state(config, result)
    assert all(expected.values())
    return expected, {name: stage["seconds"] for name, stage in result["stages"].items()}


def kill_during(config, stage, delay):
    """SIGKILL only the command itself: its JVM and its ranks must end on their own."""
    since = time.time()
    process = subprocess.Popen([LAKEMILL, "run", "-c", config], stdout=subprocess.DEVNULL)
    wait_for(lambda: stage_record(config, stage, since) or process.poll() is not None, stage, pause=0.005)
    deadline = time.monotonic() + delay
    wait_for(lambda: time.monotonic() > deadline or stage_record(config, stage)["status"] != "running", "", pause=0.005)
    assert process.poll() in (None, 0)
    family = []
    with suppress(psutil.NoSuchProcess):
        family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    return family


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_killed_in_every_stage_ends_like_an_undisturbed_one(undisturbed, tmp_path, seed):
    expected, seconds = undisturbed
    config, rng, orphans = pipeline(tmp_path), random.Random(seed), []
    for stage in STAGES:
        orphans += kill_during(config, stage.name, rng.random() * seconds[stage.name])
    assert state(config, lakemill_json("run", "-c", config)) == expected
    assert orphans
    assert not any(map(is_alive, orphans))


def test_two_runs_at_once_share_the_work(undisturbed, tmp_path):
    config = pipeline(tmp_path)
    runs = [subprocess.Popen([LAKEMILL, "run", "-c", config, "--json"], stdout=subprocess.PIPE) for _ in range(2)]
    results = [json.loads(run.communicate()[0]) for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    assert sorted(result["stages"]["train"]["status"] for result in results) == ["cached", "ran"]
    assert state(config, results[0]) == state(config, results[1]) == undisturbed[0]


def test_a_full_disk_gives_a_clear_error_in_every_stage_and_a_rerun_recovers(undisturbed, tmp_path):
    """On a real small file system, mounted in a namespace of the test's own."""
    script = 'mount -t tmpfs -o size=64m tmpfs "$1" && exec "$2" "$3" "$1"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", tmp_path, sys.executable, __file__]
    tests = {"PYTHONPATH": str(Path(__file__).parents[2])}
    report = json.loads(subprocess.check_output(command, env=os.environ | tests).splitlines()[-1])
    assert {"ingest_lake", "curate", "tokenize", "train", "register"} <= report["errors"].keys()
    assert {stage: error for stage, error in report["errors"].items() if "is full" not in error} == {}
    assert report["state"] == json.loads(json.dumps(undisturbed[0]))


def run_on_a_disk_that_fills(folder):
    import lakemill
    from lakemill.pipeline.engine import begin_run, run_stage

    config, ballast, errors = pipeline(folder), folder / "ballast", {}
    run = begin_run(lakemill.load_config(config), "full")
    for stage in STAGES:
        # Enough for the lease and the stage's record, so that the stage itself meets the full disk.
        disk = os.statvfs(folder)
        ballast.write_bytes(bytes(disk.f_bavail * disk.f_frsize - 16 * 1024))
        try:
            run_stage(run, stage)
        except lakemill.LakemillError as error:
            errors[stage.name] = str(error)
        ballast.unlink()
        if stage.name in errors:
            run_stage(run, stage)
    print(json.dumps({"errors": errors, "state": state(config, run.result().model_dump())}))


if __name__ == "__main__":
    run_on_a_disk_that_fills(Path(sys.argv[1]))
