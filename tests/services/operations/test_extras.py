"""Each extra, installed alone from the wheel, does its own job. The tests share one home and run in order."""

import json
from functools import cache
from pathlib import Path

import boto3
import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.files import pdf, warc, web_page, word, workbook, zipped
from support.forensics import files_holding
from support.kafka import Topic
from support.kubernetes import control_plane
from support.pipelines import paragraphs, write_pipeline
from support.processes import free_port, lakemill_json, server, wait_for
from support.stores import minio, new_bucket
from support.wheel import CHECKOUT, Installation, build_wheel, environment

STAGES = {
    "etl": ("ingest_lake", "ingest_stream", "curate", "fit_tokenizer", "tokenize"),
    "training": ("train",),
    "serving": ("evaluate", "register", "promote"),
}
LIBRARIES = {
    None: set(),
    "s3": {"boto3"},
    "etl": {"boto3", "pyspark", "transformers"},
    "training": {"boto3", "torch"},
    "serving": {"boto3", "torch", "transformers"},
    "airflow": {"airflow"},
    "kubernetes": {"kubernetes"},
}
CODECS = ("gzip", "snappy", "lz4", "zstd")
NAME = "Oyelaran-Voss"


@pytest.fixture(scope="module")
def only(tmp_path_factory):
    """Gives the installation that has just one extra, or none."""
    wheel = build_wheel(tmp_path_factory.mktemp("dist"))
    return cache(lambda extra: Installation(tmp_path_factory.mktemp(extra or "core"), wheel, extra))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Its sources and settings call on each library that is imported only when it is needed."""
    folder, texts = tmp_path_factory.mktemp("pipeline"), paragraphs()
    with Topic() as topic:
        for number, codec in enumerate(CODECS):
            topic.send([(0, None, json.dumps({"text": texts[200 + number] * 2}).encode())], compression=codec)
        config = write_pipeline(
            folder,
            100,
            sources=[{"name": "docs", "path": "lake", "id_field": "id"}, {"name": "feed", "kafka": topic.settings}],
            curate={"filters": "default", "dedup": "near", "languages": ["en"], "redact_pii": True},
            evaluate={"head_scores": True},
        )
        (folder / "lake" / "page.html").write_text(f"<html><body><p>{texts[210]}</p></body></html>")
        rows = [{"id": f"named-{n}", "text": f"By {NAME}. {texts[220 + n]}"} for n in range(3)]
        pq.write_table(pa.Table.from_pylist(rows), folder / "lake" / "named.parquet")
        yield config


@pytest.fixture(scope="module")
def run(only, config):
    """One run, of which each extra does its own stages. `prepare` checks them all, and so needs them all."""
    lakemill_json("stage", "prepare", "--run-id=relay", "-c", config)
    return {
        stage: only(extra).lakemill_json("stage", stage, "--run-id=relay", "-c", config)
        for extra, stages in STAGES.items()
        for stage in stages
    }


@pytest.mark.parametrize("extra", LIBRARIES)
def test_an_extra_brings_none_of_the_others_libraries(only, extra):
    code = "import sys, importlib.util as u; print(*filter(u.find_spec, sys.argv[1:]))"
    assert set(only(extra).execute(code, "pytest", *set().union(*LIBRARIES.values())).split()) == LIBRARIES[extra]


def test_etl_training_and_serving_take_one_run_from_files_to_a_champion(run):
    assert {stage["status"] for stage in run.values()} == {"ran"}
    assert [run[stage]["outputs"]["accepted"] for stage in ("ingest_lake", "ingest_stream")] == [104, len(CODECS)]
    assert run["promote"]["outputs"]["champion"] == 1


def test_core_writes_configs_and_shards_shows_runs_and_names_the_extra_that_it_lacks(only, config, run, tmp_path):
    core = only(None)
    started = core.lakemill_json("init", tmp_path / "new", "--lake", config.parent / "lake")["config"]
    assert 'needs the "etl" extra' in core.lakemill_json("run", "-c", started, status=2)["error"]
    assert 'needs the "training" extra' in core.lakemill_json("plan", "-c", started, status=2)["error"]
    assert 'needs the "serving" extra' in core.lakemill_json("generate", "The", "-c", config, status=2)["error"]
    assert core.lakemill_json("status", "relay", "-c", config)["status"] == "succeeded"
    shard = run["tokenize"]["outputs"]["shards"][0]
    code = "import sys, lakemill; print(len(lakemill.IndexedDataset(sys.argv[1])))"
    assert int(core.execute(code, shard["prefix"])) == shard["documents"]


def test_etl_reads_archives_and_names_the_extra_that_reads_documents(only, tmp_path):
    plain = {"a.warc.gz": warc(web_page("http://a/", b"<p>Site</p>")), "b.json": '[{"text": "Café"}]'.encode("cp1252")}
    documents = {"c.pdf": pdf("Page"), "d.docx": word("Letter"), "e.xlsx": workbook(Rows=[["text"], ["Cell"]])}
    (tmp_path / "all.zip").write_bytes(zipped(plain | documents))
    without = only("etl").lakemill("data", "preview", tmp_path / "all.zip")
    assert [json.loads(line)["text"] for line in without.splitlines()] == ["Site", "Café"]
    (tmp_path / "c.pdf").write_bytes(documents["c.pdf"])
    refusal = only("etl").lakemill_json("data", "preview", tmp_path / "c.pdf", status=2)
    assert 'needs the "documents" extra' in refusal["error"]
    rows = only("documents").lakemill_json("data", "preview", tmp_path / "all.zip")
    assert [row["text"] for row in rows] == ["Site", "Café", "Page", "Letter", "Cell"]


def test_training_plans_and_looks_after_its_models(only, config, run, tmp_path):
    training = only("training")
    assert training.lakemill_json("plan", "-c", config)["parameters"] == run["train"]["outputs"]["parameters"]
    assert training.lakemill_json("trace", "step", 1, "-c", config)["documents"]
    training.lakemill("models", "export", "champion", tmp_path / "model", "-c", config)
    assert (tmp_path / "model" / "model.safetensors").exists()


def test_serving_generates_serves_and_inspects(only, config, run, tmp_path):
    serving, port = only("serving"), free_port()
    text = serving.lakemill_json("generate", "The", "--temperature=0", "--max-tokens=8", "-c", config)["text"]
    command = [serving.command, "serve", "--port", port, "-c", config]
    with (
        server(command, port, tmp_path / "serve.log", env=environment()),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=180, trust_env=False) as client,
    ):
        wait_for(lambda: client.get("/ready").is_success, "the champion")
        answer = client.post("/v1/completions", json={"prompt": "The", "temperature": 0, "max_tokens": 8})
    assert answer.json()["choices"][0]["text"] == text != ""

    rows = (json.dumps({"prompt": f"The value {n}", "parity": n % 2}) for n in range(8))
    (tmp_path / "prompts.jsonl").write_text("\n".join(rows))
    graph = serving.lakemill_json("inspect", "swap-graph", "0.1", "--prompts=prompts.jsonl", "-c", config, cwd=tmp_path)
    assert "parity" in graph["features"]
    assert "parity" in Path(graph["page"]).read_text()


def test_etl_keeps_the_data_of_a_home_that_has_models(only, config, run):
    def etl(*arguments):
        return only("etl").lakemill_json(*arguments, "-c", config)

    again = etl("run", "--until=tokenize")
    assert (again["status"], again["stages"]["prepare"]["outputs"]["champion"]) == ("up_to_date", 1)
    assert len(etl("data", "dump", "curated")) == run["curate"]["outputs"]["kept"]
    assert "docs" in Path(etl("data", "report")["report"]).read_text()
    assert [dataset["version"] for dataset in etl("trace", "doc", "named-0")["datasets"]] == [1]
    assert etl("gc")["kept_versions"] == [1]
    erased = etl("erase", f"--contains={NAME}", "--yes")
    assert (erased["documents"], erased["affected_models"]) == (3, [1])
    assert files_holding(config.parent / ".lakemill", NAME) == []


def test_airflow_builds_the_dags(only, config, tmp_path):
    code = (
        "import json, sys; from lakemill.orchestration.airflow import build_dags;"
        "print(json.dumps({name: dag.task_ids for name, dag in build_dags(sys.argv[1]).items()}))"
    )
    dags = json.loads(only("airflow").execute(code, config, AIRFLOW_HOME=tmp_path).splitlines()[-1])
    assert dags.keys() == {"small_ingest", "small_retrain"}
    assert set(dags["small_retrain"]) >= {stage for stages in STAGES.values() for stage in stages}


def test_kubernetes_renders_and_deploys(only, tmp_path):
    example = CHECKOUT / "infra" / "kubernetes" / "example.yaml"
    files = only("kubernetes").lakemill_json("infra", "render", tmp_path / "rendered", "-c", example)["files"]
    assert [Path(file).read_text() for file in files] == [example.with_name(Path(f).name).read_text() for f in files]
    with control_plane(tmp_path) as cluster:
        name = only("kubernetes").lakemill_json("infra", "deploy", "-c", example, KUBECONFIG=cluster.admin_config)
        cron = cluster.get(f"/apis/batch/v1/namespaces/lakemill/cronjobs/{name['CronJob']}")
    assert cron["spec"]["schedule"] == "0 3 * * 1"


def test_s3_reads_a_config_from_a_bucket_and_keeps_a_home_there(only, tmp_path):
    with minio(tmp_path) as url:
        bucket = new_bucket(url)
        body = json.dumps({"name": "remote", "home": "home", "sources": [{"name": "docs", "path": "lake"}]})
        s3 = boto3.client("s3", endpoint_url=url)
        s3.put_object(Bucket=bucket.removeprefix("s3://"), Key="lakemill.yaml", Body=body)
        places = {"AWS_ENDPOINT_URL": url, "XDG_STATE_HOME": tmp_path, "XDG_CACHE_HOME": tmp_path}
        arguments = ("--run-id=first", "--until=prepare", "-c", f"{bucket}/lakemill.yaml")
        assert only("s3").lakemill_json("stage", "prepare", *arguments, **places)["status"] == "ran"
        runs = only("s3").lakemill_json("status", "-c", f"{bucket}/lakemill.yaml", **places)["runs"]
        assert [run["run_id"] for run in runs] == ["first"]
        assert s3.head_object(Bucket=bucket.removeprefix("s3://"), Key="home/format.json")["ContentLength"]
