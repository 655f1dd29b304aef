"""The whole path through the real command, at tensor 2. The tests share one home and run in order."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lakemill import IndexedDataset
from support.pipelines import mlflow_client, paragraphs, statuses, write_pipeline
from support.processes import lakemill, lakemill_json

STEPS = 300
LOAD_WITHOUT_LAKEMILL = """
import sys
sys.modules.update(lakemill=None, lakemill_serving=None)
import mlflow, pandas
model = mlflow.pyfunc.load_model("models:/small@champion")
params = {"temperature": 0.0, "max_new_tokens": 12}
answers = [model.predict(data, params=params) for data in (["The value"], pandas.DataFrame({"prompt": ["The value"]}))]
assert answers[0] == answers[1]
print(answers[0][0], end="")
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a pipeline")
    config = write_pipeline(folder, 500, train={"steps": STEPS, "checkpoint_every": 100}, parallel={"tensor": 2})
    repeated = json.dumps({"id": "again", "text": paragraphs()[0]})
    (folder / "lake" / "second.jsonl").write_text(f'{repeated}\n{{"text": broken\n')
    return config


@pytest.fixture(scope="module")
def first(config):
    return lakemill_json("run", "-c", config)


def outputs(result, stage):
    return result["stages"][stage]["outputs"]


def test_every_row_is_accounted_for(config, first):
    assert first["status"] == "succeeded"
    ingested, curated = outputs(first, "ingest_lake"), outputs(first, "curate")
    assert (ingested["read"], ingested["accepted"], ingested["rejected"]) == (502, 501, 1)
    assert (curated["input"], curated["kept"], sum(curated["dropped"].values())) == (501, 500, 1)
    assert sum(shard["documents"] for shard in outputs(first, "tokenize")["shards"]) == 500
    [rejected] = map(json.loads, lakemill("data", "dump", "rejects", "-c", config).stdout.splitlines())
    assert rejected["origin"].endswith("second.jsonl:2")


def test_held_out_loss_is_clearly_below_a_unigram_models(first):
    tokens = {"train": [], "validation": []}
    for shard in outputs(first, "tokenize")["shards"]:
        dataset = IndexedDataset(shard["prefix"])
        tokens[shard["split"]] += [dataset[index] for index in range(len(dataset))]
    counts = np.bincount(np.concatenate(tokens["train"]), minlength=512) + 1
    unigram = -np.log(counts / counts.sum())[np.concatenate(tokens["validation"])].mean()
    assert outputs(first, "evaluate")["loss"] < 0.8 * unigram


def test_mlflow_holds_one_run_and_a_version_that_tells_its_story(config, first):
    client = mlflow_client(config)
    [run] = client.search_runs([client.get_experiment_by_name("small").experiment_id])
    logged = [json.loads(line)["loss"] for line in Path(outputs(first, "train")["metrics"]).read_text().splitlines()]
    history = sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "loss"))
    assert history == list(enumerate(logged, start=1))
    assert (run.info.status, run.data.params["train.lr"], run.data.params["parallel.tensor"]) == (
        "FINISHED",
        "0.01",
        "2",
    )
    assert run.data.metrics["bits_per_byte/docs"] == outputs(first, "evaluate")["by_source"]["docs"]
    assert Path(run.data.tags[f"checkpoint.{STEPS}"]).is_dir()
    snapshot = str(outputs(first, "curate")["snapshot_id"])
    assert {"small.curated": snapshot}.items() < {
        i.dataset.name: i.dataset.digest for i in run.inputs.dataset_inputs
    }.items()
    version = client.get_model_version_by_alias("small", "champion")
    assert (version.run_id, version.tags["iceberg.snapshot_id"]) == (run.info.run_id, snapshot)
    assert snapshot in version.description


def test_a_new_process_without_lakemill_generates_from_the_champion(config, first):
    environment = os.environ | {"MLFLOW_TRACKING_URI": outputs(first, "register")["tracking_uri"]}
    done = subprocess.run(
        [sys.executable, "-c", LOAD_WITHOUT_LAKEMILL], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    ours = lakemill_json("generate", "The value", "--temperature=0", "--max-tokens=12", "-c", config)
    assert done.stdout == ours["text"] != ""


def test_a_second_run_is_up_to_date_and_starts_no_jvm(config, first, tmp_path):
    java = tmp_path / "bin" / "java"
    java.parent.mkdir()
    java.write_text(f'#!/bin/sh\ntouch "{tmp_path}/started"\nexit 1\n')
    java.chmod(0o755)
    (tmp_path / "release").write_text('JAVA_VERSION="17.0.1"\n')
    second = lakemill_json("run", "-c", config, env=os.environ | {"JAVA_HOME": str(tmp_path)})
    assert second["status"] == "up_to_date"
    assert not (tmp_path / "started").exists()
    for stage in ("curate", "fit_tokenizer", "tokenize", "train", "evaluate", "register"):
        assert (statuses(second)[stage], outputs(second, stage)) == ("cached", outputs(first, stage))
    assert lakemill_json("status", second["run_id"], "-c", config) == second


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=1", 'Did you mean "train.steps"'),
        ("parallel.tensor=3", "parallel.tensor is 3"),
        ("sources=[{name: other, path: nowhere}]", "nowhere"),
        ("sources=[{name: other, path: empty}]", "empty"),
        ("sources[0].text_field=body", "text_field"),
    ],
)
def test_bad_input_is_refused_before_training(config, first, override, message):
    (config.parent / "empty").mkdir(exist_ok=True)
    done = lakemill("run", "-c", config, "--set", override, "--json", status=2)
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert json.loads(done.stdout)["status"] == "failed"


def test_a_new_learning_rate_reruns_only_training_and_what_follows(config, first):
    result = lakemill_json("run", "-c", config, "--set", "train.lr=1e-5", "--set", "parallel.tensor=1")
    ran = [name for name, status in statuses(result).items() if status == "ran"]
    assert ran == ["prepare", "train", "evaluate", "register", "promote"]
    listed = lakemill_json("models", "list", "-c", config)
    assert [(row["version"], row["aliases"]) for row in listed] == [(1, ["champion"]), (2, ["challenger"])]
    assert listed[0]["bits_per_byte"] < listed[1]["bits_per_byte"]


def test_export_gives_the_trained_folder(config, first, tmp_path):
    lakemill("models", "export", "champion", tmp_path / "out", "-c", config)
    trained = Path(outputs(first, "train")["export"])
    assert {f.name: f.read_bytes() for f in (tmp_path / "out").iterdir()} == {
        f.name: f.read_bytes() for f in trained.iterdir()
    }
    assert "already holds" in lakemill("models", "export", "1", tmp_path / "out", "-c", config, status=2).stderr


def test_doctor_passes_a_good_pipeline_and_names_a_missing_lake(config, tmp_path):
    assert lakemill_json("doctor", "-c", config)["ok"]
    report = lakemill_json("doctor", "-c", shutil.copy(config, tmp_path), status=1)
    [failed] = [check for check in report["checks"] if check["status"] == "failed"]
    assert str(tmp_path / "lake") in failed["detail"]


def test_help_imports_nothing_heavy():
    code = (
        "import sys, lakemill.cli.main; print(*{'torch', 'pyspark', 'mlflow', 'pyarrow', 'airflow'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
