"""Catalogs that apply a change and then answer 500, or that answer 500 and apply it later."""

import itertools
import json

import pytest
from pyiceberg.table import StaticTable

from lakemill.errors import LakemillError
from lakemill_etl.maintenance.expiry import expire
from lakemill_etl.tables.store import Tables
from support import stores
from support.etl import KEEP_ALL, Pipeline, documents, stage, write_jsonl
from support.kafka import Topic
from support.lossy import lossy
from support.rest_catalog import rest_catalog
from support.sparkless import sparkless


@pytest.fixture(scope="module", params=["glue", "rest"])
def catalog(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalog")
    server = stores.moto(folder) if request.param == "glue" else rest_catalog(folder, "a-token")
    with server as url, lossy(url) as gateway, sparkless(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
        properties = {"token": "a-token"} if request.param == "rest" else {}
        yield gateway, {"type": request.param, "uri": gateway.url, "properties": properties}


def texts(pipeline, name):
    """Read a table with PyIceberg's own scan."""
    table = StaticTable.from_metadata(Tables(pipeline.home).load(name).metadata_location)
    return sorted(table.scan().to_arrow()["text"].to_pylist())


def test_rows_land_once_and_stay_readable_when_every_reply_is_lost(catalog, tmp_path):
    gateway, settings = catalog
    gateway.fates = itertools.repeat("lost")  # boto3 asks again, and then hears that its version is stale
    with Topic() as topic:
        topic.send([(0, None, json.dumps(row).encode()) for row in documents(5, 100)])
        pipeline = Pipeline(tmp_path, name="lost", curate=KEEP_ALL, catalog=settings)
        pipeline.settings["sources"].append({"name": "feed", "kafka": topic.settings})
        write_jsonl(pipeline.lake / "a.jsonl", [*documents(10), {"text": ""}])
        first = pipeline.run("curate")
        assert [pipeline.outcomes[name].outputs["accepted"] for name in ("ingest_lake", "ingest_stream")] == [10, 5]
        write_jsonl(pipeline.lake / "a.jsonl", documents(20))
        pipeline.run("curate")
    assert stage("curate").reuse(pipeline.context("curate"), first)
    assert expire(pipeline.home, set(), dry_run=False) > 0
    assert gateway.lost >= 15
    assert texts(pipeline, "raw") == sorted(row["text"] for row in documents(20) + documents(5, 100))
    assert texts(pipeline, "curated") == sorted(row["text"] for row in documents(10) + documents(5, 100))
    assert pipeline.rows("rejects") == []


@pytest.mark.parametrize("outage", ["brief", "lasting"])
def test_a_commit_that_arrives_after_its_writer_gave_it_up_is_refused(catalog, tmp_path, outage):
    gateway, settings = catalog
    gateway.fates, gateway.late = iter(()), []
    pipeline = Pipeline(tmp_path, name=f"late{outage}", catalog=settings)
    write_jsonl(pipeline.lake / "a.jsonl", documents(3))
    pipeline.ingest()
    write_jsonl(pipeline.lake / "b.jsonl", documents(3, 3))
    if outage == "lasting":
        gateway.fates = itertools.repeat("late")
        with pytest.raises(LakemillError, match=f"the {settings['type']} catalog"):
            pipeline.ingest()
        gateway.fates = iter(())
        assert expire(pipeline.home, set(), dry_run=False) > 0
    else:
        gateway.fates = iter(["late"] * (11 if settings["type"] == "glue" else 1))  # boto3 asks 11 times
        assert pipeline.ingest().outputs["accepted"] == 3
    assert gateway.late and 200 not in [deliver()[0] for deliver in gateway.late]
    pipeline.ingest()
    assert texts(pipeline, "raw") == sorted(row["text"] for row in documents(6))
