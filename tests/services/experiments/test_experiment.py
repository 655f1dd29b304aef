"""`lakemill experiment`, against an MLflow server that asks for a login."""

import subprocess
from collections import Counter
from pathlib import Path

import pytest
from mlflow import MlflowClient

from lakemill import UsageError
from lakemill.pipeline.runs import Run
from support.pipelines import paragraphs, stage_record, statuses, write_documents, write_pipeline
from support.processes import LAKEMILL, kill_tree, wait_for
from support.receivers import LOGIN, mlflow_server
from support.sparkless import sparkless
from support.trials import call, home_of, outputs, sets, weights

RATES = ["--vary", "train.lr=1e-5,0.01,1e30,3e-4"]


def test_a_killed_experiment_goes_on_ranks_and_is_adopted(tmp_path, monkeypatch):
    with mlflow_server(tmp_path, login=True) as url, sparkless():
        monkeypatch.setenv("TRACKING", url.replace("://", "://{}:{}@".format(*LOGIN)))
        write_documents(tmp_path / "reference.jsonl", paragraphs()[400:410])
        sections = {"mlflow": {"tracking_uri": "${TRACKING}"}, "evaluate": {"reference": ["reference.jsonl"]}}
        config = write_pipeline(tmp_path, 150, **sections)
        first = subprocess.Popen([LAKEMILL, "experiment", "rates", *RATES, "-c", config])
        try:
            done = tmp_path / ".lakemill/pipelines/small/variants/rates-1.json"
            wait_for(lambda: first.poll() is not None or done.exists(), "the first variant", 400)
        finally:
            kill_tree(first)
        assert stage_record(config, "evaluate")["status"] == "ran"

        result = call(config, "experiment", "rates", *RATES)
        assert [each["set"]["train.lr"] for each in result["variants"]] == [0.01, 0.0003, 0.00001]
        assert [each["name"] for each in result["failed"]] == ["rates-3"]
        best, *others = result["variants"]
        for each in others:
            low, high = each["behind_best"]
            assert 0 < low < each["bits_per_byte"] - best["bits_per_byte"] < high
            assert each["reference"] > best["reference"]
        records = (pair for run in Run.newest_first(home_of(config)) for pair in run.records().items())
        ran = Counter(name for name, record in records if record.status == "ran")
        assert [ran[name] for name in ("ingest_lake", "curate", "fit_tokenizer", "tokenize", "train")] == [
            1,
            1,
            1,
            1,
            3,
        ]
        page = Path(result["page"]).read_text()
        assert page.count("<polyline") == 6 and "Failed: rates-3" in page

        client = MlflowClient(*[url.replace("://", "://{}:{}@".format(*LOGIN))] * 2)
        runs = client.search_runs([client.get_experiment_by_name("small").experiment_id])
        parents = {run.info.run_name: run.data.tags.get("mlflow.parentRunId") for run in runs}
        assert len(runs) == 5 and parents == {"rates": None} | {f"rates-{n}": result["mlflow_run_id"] for n in "1234"}
        assert client.search_registered_models() == []

        adopted = call(config, "run", *sets(*result["adopt"]))
        assert (statuses(adopted)["train"], outputs(adopted, "promote")["champion"]) == ("cached", 1)
        assert weights(outputs(adopted, "train")["export"]) == weights(best["export"])
        assert outputs(adopted, "evaluate")["bits_per_byte"] == pytest.approx(best["bits_per_byte"])
        version = client.get_model_version_by_alias("small", "champion")
        assert client.get_run(version.run_id).info.run_name.startswith("v1 ")
        stored = [file.read_bytes() for file in (tmp_path / ".lakemill").rglob("*") if file.is_file()]
        assert not any(LOGIN[1].encode() in data for data in [*stored, repr([runs, result, adopted]).encode()])


def test_seeds_are_averaged_and_a_winning_curation_is_cached_for_production(tmp_path):
    config = write_pipeline(tmp_path, 150, train={"steps": 5}, curate={"max_dropped_share": 1})
    with sparkless():
        result = call(config, "experiment", "f", "--vary=curate.filters=gopher", "--seeds=2")
        [only] = result["variants"]
        assert len(set(only["by_seed"])) == 2 and only["bits_per_byte"] == pytest.approx(sum(only["by_seed"]) / 2)
        assert result["adopt"] == ["curate.filters=gopher"]
        assert statuses(call(config, "run", "--until=train", *sets(*result["adopt"])))["train"] == "cached"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--vary=train.rl=1,2"], "train.rl"),
        (["--vary=train.lr=0.01,0"], "train.lr=0 is wrong"),
        (["--vary=train.lr=0.01,fast"], "train.lr=fast is wrong"),
        (["--vary=train.lr"], "KEY=V1,V2"),
        (["--vary=train.lr=1e-3,0.001"], "twice"),
        (["--vary=train.lr=1", "--vary=train.lr=2"], "once for each key"),
        (["--vary=model.heads=2,3"], "model.heads=3 is wrong"),
        (["--vary=home=a,b"], "changes no model"),
        (["--vary=sources[0].path=a,b"], "cannot change"),
        (["--vary=train.steps=1,2,3,4,5", "--seeds=13"], "65 runs, and the most is 64"),
    ],
)
def test_a_wrong_grid_is_refused_before_anything_runs(tmp_path, options, message):
    config = write_pipeline(tmp_path, 10)
    with pytest.raises(UsageError, match=message):
        call(config, "experiment", "x", *options)
    assert Run.newest_first(home_of(config)) == []
