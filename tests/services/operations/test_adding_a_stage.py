"""The stage that docs/extending.md adds, in a copy of the source that gains only that module and that entry."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.pipelines import statuses, write_pipeline
from support.processes import lakemill, lakemill_json

CHECKOUT = Path(__file__).parents[3]
NEW = "list_openings"


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """The environment in which `lakemill` is the copy."""
    source = tmp_path_factory.mktemp("source")
    for package in ("core/lakemill", "etl/lakemill_etl"):
        shutil.copytree(CHECKOUT / package, source / Path(package).name)
    section = (CHECKOUT / "docs" / "extending.md").read_text().partition("## A stage")[2]
    module, entry = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:2]
    (source / "lakemill_etl" / "stages" / f"{NEW}.py").write_text(module)
    graph, following = source / "lakemill" / "pipeline" / "graph.py", 'StageSpec(\n        "fit_tokenizer",'
    graph.write_text(graph.read_text().replace(following, f"{entry}, {following}"))
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(source), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_pipeline(tmp_path_factory.mktemp("pipeline"), documents=60)


@pytest.fixture(scope="module")
def earlier(config):
    return lakemill_json("run", "--until", "fit_tokenizer", "-c", config)


def test_earlier_runs_still_read_as_finished(extended, config, earlier):
    assert earlier["status"] == "succeeded"
    assert lakemill_json("status", earlier["run_id"], "-c", config, env=extended) == earlier
    [file] = config.parent.glob(f".lakemill/pipelines/small/runs/{earlier['run_id']}*/run.json")
    as_first_released = {key: value for key, value in json.loads(file.read_text()).items() if key != "stages"}
    file.write_text(json.dumps(as_first_released))
    assert lakemill_json("status", earlier["run_id"], "-c", config, env=extended) == earlier


def test_a_run_that_began_before_the_upgrade_finishes_without_the_stage(extended, config, earlier):
    lakemill("stage", "prepare", "--run-id", "begun", "--until", "fit_tokenizer", "-c", config)
    ended = {
        name: lakemill_json("stage", name, "--run-id", "begun", "-c", config, env=extended)["status"]
        for name in ("ingest_lake", "ingest_stream", "curate", NEW, "fit_tokenizer")
    }
    assert (ended[NEW], ended["fit_tokenizer"]) == ("skipped", "cached")
    assert lakemill_json("status", "begun", "-c", config, env=extended)["status"] == "up_to_date"


def test_it_runs_locally_and_gc_and_erase_reach_it(extended, config, earlier):
    def call(*arguments):
        return lakemill_json(*arguments, "-c", config, env=extended)

    first = call("run", "--until", "fit_tokenizer")
    assert [statuses(first)[name] for name in ("curate", NEW, "fit_tokenizer")] == ["cached", "ran", "cached"]
    old = Path(first["stages"][NEW]["outputs"]["file"])
    held_out = [row for row in call("data", "dump", "curated") if row["split"] == "validation"]
    assert held_out and sorted(json.loads(old.read_text())) == sorted(row["text"][:80] for row in held_out)
    assert statuses(call("run", "--until", NEW))[NEW] == "cached"

    new = Path(call("run", "--until", NEW, "--force", NEW)["stages"][NEW]["outputs"]["file"])
    assert call("gc")["by_kind"]["openings"] > 0
    assert (old.exists(), new.exists()) == (False, True)
    call("erase", "--doc", held_out[0]["doc_id"], "--yes")
    assert not new.exists()


def test_it_is_a_task_of_the_dag_with_a_timeout_of_its_own(extended, config):
    program = f"""
import json
from lakemill.orchestration.airflow import build_dags
dags = build_dags({str(config)!r}, overrides=["airflow.timeout_hours.{NEW}=3"])
task = dags["small_retrain"].get_task("{NEW}")
hours = task.execution_timeout.total_seconds() / 3600
print(json.dumps([list(task.upstream_task_ids), hours, "{NEW}" in dags["small_ingest"].task_ids]))
"""
    environment = extended | {"AIRFLOW_HOME": str(config.parent / "airflow")}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [["curate"], 3, False]


def test_it_is_a_job_of_the_state_machine(extended, tmp_path):
    lakemill("infra", "render", tmp_path, "-c", CHECKOUT / "infra" / "aws" / "example.yaml", env=extended)
    states = json.loads((tmp_path / "state-machine.json").read_text())["States"]
    step = states[states["curate"]["Next"]]
    jobs = {name: job["Parameters"] for branch in step["Branches"] for name, job in branch["States"].items()}
    assert (jobs.keys(), step["Next"]) == ({NEW, "fit_tokenizer"}, "tokenize")
    assert (jobs[NEW]["Parameters"]["stage"], jobs[NEW]["JobQueue"]) == (NEW, "${SmallQueue}")
