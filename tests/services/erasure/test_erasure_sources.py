"""Erasure beside a running stream, under SIGKILL, and on a versioned bucket."""

import json
import subprocess
import sys
from types import SimpleNamespace

import boto3
import pytest

import lakemill
from lakemill.errors import LakemillError
from lakemill.lineage.erasures import Selector
from lakemill.pipeline.erasing import erase
from lakemill.storage.s3 import S3Location
from lakemill_etl.lineage.fates import trace_document
from lakemill_etl.streaming import ingester
from lakemill_etl.tables.store import Tables
from support.etl import Pipeline, documents, write_jsonl
from support.forensics import files_holding
from support.kafka import Topic
from support.processes import DOOMED, LAKEMILL, kill_tree, lakemill_json, wait_for
from support.sparkless import sparkless
from support.stores import minio, new_bucket

SECRET = "Oyelaran-Voss"
PLAIN = {"curate": {"filters": "none", "dedup": "exact"}, "tokenizer": {"vocab_size": 260}}


def message(key, text):
    return 0, key.encode(), json.dumps({"text": text, "title": text}).encode()


def run_data_stages(pipeline):
    return lakemill.run(pipeline.home.config, until="tokenize").stages


def test_a_running_stream_blocks_what_was_erased_and_no_earlier_version_comes_back(tmp_path):
    with Topic() as topic:
        source = {"name": "feed", "kafka": topic.settings | {"keyed": True}, "metadata": ["title"]}
        pipeline = Pipeline(tmp_path, sources=[source], ingest={"commit_seconds": 0.1}, **PLAIN)
        topic.send([message(f"other-{n}", f"Text number {n}.") for n in range(5)])
        topic.send([message("updated", "A first draft."), message("updated", f"Now by {SECRET}.")])
        topic.send([message("corrected", f"By {SECRET}."), message("corrected", "By nobody."), message("only", SECRET)])
        run_data_stages(pipeline)
        assert trace_document(pipeline.home, "only").origin == f"{topic.settings['topic']}/0@9"

        stream = subprocess.Popen([LAKEMILL, "stream", "-c", pipeline.save()])
        try:
            topic.send([message("before", "The stream is running.")])
            wait_for(lambda: "before" in pipeline.column("raw", "key"), "the stream")
            assert erase(pipeline.home, Selector("contains", SECRET), "").documents == 3
            topic.send([message("new", SECRET), message("only", "Other text."), message("after", "Still running.")])
            wait_for(lambda: "after" in pipeline.column("raw", "key"), "the stream after the erasure")
        finally:
            kill_tree(stream)
        run_data_stages(pipeline)

    assert files_holding(tmp_path / ".lakemill", SECRET) == []
    kept = {row["key"]: row["text"] for row in pipeline.rows("curated") if not row["key"].startswith("other")}
    assert kept == {"corrected": "By nobody.", "before": "The stream is running.", "after": "Still running."}
    assert pipeline.column("rejects", "reason") == ["erased"] * 3
    assert len(pipeline.rows("raw")) + len(pipeline.rows("rejects")) == 14


def test_a_new_stream_whose_first_commit_lost_its_lease_blocks_what_is_erased_later(tmp_path, monkeypatch):
    land, landings = ingester.land, [lambda *_: None]
    monkeypatch.setattr(ingester, "land", lambda *arguments: (landings.pop() if landings else land)(*arguments))
    with Topic() as topic, sparkless():
        sources = [{"name": "docs", "path": "lake"}, {"name": "feed", "kafka": topic.settings}]
        pipeline = Pipeline(tmp_path, sources=sources, ingest={"commit_seconds": 0.1}, **PLAIN)
        write_jsonl(pipeline.lake / "a.jsonl", [{"text": SECRET}, *documents(3)])
        pipeline.ingest()

        def stop():  # asked before each poll
            if SECRET in pipeline.column("raw", "text") and not stream.tally.accepted:
                erase(pipeline.home, Selector("contains", SECRET), "")
                topic.send([message("copy", SECRET), message("other", "Other text.")])
            return stream.tally.accepted + stream.tally.rejected == 2

        with ingester.Ingester(Tables(pipeline.home), pipeline.home.config.sources[1]) as stream:
            stream.follow(SimpleNamespace(is_set=stop), lambda tally: None)
    assert (landings, stream.tally.accepted) == ([], 1)
    assert files_holding(tmp_path / ".lakemill", SECRET) == []


def test_an_erasure_killed_at_any_commit_completes_when_it_is_run_again(tmp_path):
    pipeline = Pipeline(tmp_path, **PLAIN)
    write_jsonl(pipeline.lake / "a [1].jsonl", [{"text": SECRET}, {"text": SECRET}])
    write_jsonl(pipeline.lake / "b.jsonl", documents(30))
    run_data_stages(pipeline)
    command = ["erase", "--origin", "a [1].jsonl", "--yes", "-c", pipeline.save()]
    for commit in (1, 2, 2, 2):  # raw, then each of the other tables
        assert subprocess.run([sys.executable, "-c", DOOMED, str(commit), *command]).returncode == -9
    assert lakemill_json(*command)["documents"] == 1
    assert files_holding(tmp_path / ".lakemill", SECRET) == []
    assert run_data_stages(pipeline)["curate"].outputs["kept"] == 30
    assert lakemill_json(*command)["documents"] == 0


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with minio(tmp_path) as url:
        yield url


def test_a_versioned_bucket_loses_its_old_versions_or_the_result_says_so(tmp_path, endpoint, monkeypatch):
    s3, home = boto3.client("s3", endpoint_url=endpoint), new_bucket(endpoint)
    bucket = home.removeprefix("s3://")
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    pipeline = Pipeline(tmp_path / "pipeline", home=f"{home}/home", s3={"endpoint_url": endpoint}, **PLAIN)
    write_jsonl(pipeline.lake / "a.jsonl", [*documents(30), {"text": f"By {SECRET}."}, {"text": "By Ishikawa-Brandt."}])
    run_data_stages(pipeline)

    def every_version(folder):
        for page in s3.get_paginator("list_object_versions").paginate(Bucket=bucket):
            for item in page["Versions"]:
                file = folder / item["VersionId"] / item["Key"].rpartition("/")[2]
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(
                    s3.get_object(Bucket=bucket, Key=item["Key"], VersionId=item["VersionId"])["Body"].read()
                )
        return folder

    assert len(files_holding(every_version(tmp_path / "before"), SECRET)) >= 3  # raw, curated and a shard
    result = erase(pipeline.home, Selector("contains", SECRET), "")
    assert not any("could NOT" in note for note in result.notes)
    assert files_holding(every_version(tmp_path / "after"), SECRET) == []
    assert len(files_holding(tmp_path / "after", "Ishikawa-Brandt")) >= 3

    def denied(_):
        raise LakemillError("Access Denied")

    monkeypatch.setattr(S3Location, "delete_old_versions", denied)
    assert any("could NOT" in note for note in erase(pipeline.home, Selector("contains", "Ishikawa"), "").notes)
