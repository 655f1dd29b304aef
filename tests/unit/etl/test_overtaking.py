"""Runs and collections that others overtake."""

import os
import sqlite3
import threading
import time

import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.expressions.visitors import _ManifestEvalVisitor

from lakemill.errors import LakemillError, UsageError
from lakemill.pipeline.engine import begin_run, run_stage
from lakemill.pipeline.graph import stage_named
from lakemill.storage.fencing import LeaseLost, unfenced
from lakemill.storage.local import LocalLocation
from lakemill_etl.maintenance.expiry import expire
from lakemill_etl.tables.store import Tables
from support.etl import KEEP_ALL, Pipeline, documents, stage, write_jsonl
from support.sparkless import sparkless


@pytest.fixture
def pipeline(tmp_path):
    pipeline = Pipeline(tmp_path, curate=KEEP_ALL)
    pipeline.source["on_delete"] = "drop"
    write_jsonl(pipeline.lake / "a.jsonl", documents(2))
    with sparkless():
        yield pipeline


def prepared(pipeline, run_id):
    """Begin a run, and return the function that ingests for it."""
    run = begin_run(pipeline.home.config, run_id, "ingest_lake")
    run_stage(run, stage_named("prepare"))
    return lambda: run_stage(run, stage_named("ingest_lake"))


def abandon_writers_lease(pipeline):
    with unfenced():
        pipeline.home.lease_file("tables").write_json(
            {"purpose": "stalled", "machine": "far", "pid": 1, "token": "t", "expires": 0}
        )


def test_an_older_listing_does_not_drop_a_file_that_a_later_run_ingested(pipeline):
    older = prepared(pipeline, "older")
    write_jsonl(pipeline.lake / "b.jsonl", documents(2, 2))
    prepared(pipeline, "newer")()
    assert older().status == "skipped"
    assert pipeline.column("raw", "key") == ["d0", "d1", "d2", "d3"]


def test_an_older_listing_does_not_undo_a_later_run_that_found_nothing_new(pipeline):
    file = write_jsonl(pipeline.lake / "b.jsonl", documents(2, 2))
    prepared(pipeline, "first")()
    os.rename(file, pipeline.folder / "away")
    older = prepared(pipeline, "older")
    os.rename(pipeline.folder / "away", file)
    assert prepared(pipeline, "newer")().status == "skipped"
    older()
    assert len(pipeline.rows("raw")) == 4


def test_a_run_that_nothing_overtook_reads_only_the_files_that_it_pinned(pipeline):
    prepared(pipeline, "first")()
    second = prepared(pipeline, "second")
    write_jsonl(pipeline.lake / "b.jsonl", documents(2, 2))
    second()
    assert len(pipeline.rows("raw")) == 2


def test_an_older_run_does_not_bring_back_the_settings_that_a_later_run_changed(pipeline):
    write_jsonl(pipeline.lake / "b.jsonl", documents(2, 2))
    older = prepared(pipeline, "older")
    pipeline.source["exclude"] = ["b.jsonl"]
    prepared(pipeline, "newer")()
    with pytest.raises(UsageError, match=r"A later run .* Start a new run"):
        older()
    assert len(pipeline.rows("raw")) == 2


def test_an_older_snapshot_of_an_iceberg_source_does_not_undo_a_newer_one(pipeline):
    uri = f"sqlite:///{pipeline.folder}/theirs.db"
    catalog = SqlCatalog("theirs", uri=uri, warehouse=f"file://{pipeline.folder}/theirs")
    catalog.create_namespace("db")
    table = catalog.create_table("db.docs", pa.Table.from_pylist(documents(1)).schema)
    table.append(pa.Table.from_pylist(documents(2)))
    iceberg = {"table": "db.docs", "catalog_name": "theirs", "catalog": {"type": "sqlite", "uri": uri}}
    pipeline.settings["sources"] = [{"name": "docs", "iceberg": iceberg}]
    older = prepared(pipeline, "older")
    table.append(pa.Table.from_pylist(documents(2, 2)))
    prepared(pipeline, "newer")()
    older()
    assert len(pipeline.rows("raw")) == 4


def test_taking_over_the_writers_lease_changes_no_snapshot_and_no_result(pipeline):
    first, tables = pipeline.run("curate"), Tables(pipeline.home)
    ingested, loaded = pipeline.outcomes["ingest_lake"], tables.load("rejects")
    before = {name: tables.load(name).metadata for name in ("raw", "rejects", "curated", "dropped")}
    abandon_writers_lease(pipeline)
    assert pipeline.ingest().content_id == ingested.content_id
    assert stage("curate").reuse(pipeline.context("curate"), first)
    for name, earlier in before.items():
        now = tables.load(name).metadata
        assert now.last_partition_id > earlier.last_partition_id
        assert (now.snapshots, now.refs, now.specs()) == (earlier.snapshots, earlier.refs, earlier.specs())
    tables.commit(loaded)  # it was loaded before the takeover, by a writer that has lost nothing


def test_gc_that_wakes_deletes_nothing_that_a_later_writer_wrote(pipeline, monkeypatch):
    pipeline.ingest()
    walk = LocalLocation.walk

    def overtaken(folder):
        if folder.name == "raw":
            monkeypatch.undo()
            abandon_writers_lease(pipeline)
            write_jsonl(pipeline.lake / "b.jsonl", documents(2, 2))
            (writer := threading.Thread(target=pipeline.ingest)).start()
            writer.join()
        return walk(folder)

    monkeypatch.setattr(LocalLocation, "walk", overtaken)
    with pytest.raises(LeaseLost):
        expire(pipeline.home, set(), dry_run=False)
    assert len(pipeline.rows("raw")) == 4


def test_a_catalog_that_another_process_keeps_locked_is_reported(pipeline, monkeypatch, caplog):
    monkeypatch.setattr("lakemill_etl.tables.catalog.PATIENCE_SECONDS", 0.05)
    pipeline.settings["catalog"] = {"uri": f"sqlite:///{pipeline.folder}/locked.db?timeout=0.3"}
    Tables(pipeline.home).load("raw")
    other = sqlite3.connect(pipeline.folder / "locked.db")
    other.execute("begin immediate")
    with pytest.raises(LakemillError, match=r"locked\.db.* is locked\. If a stopped process"):
        pipeline.ingest()
    assert "Still waiting for the sqlite catalog" in caplog.text
    other.close()
    assert pipeline.ingest().outputs["accepted"] == 2


def test_files_are_replaced_however_pyicebergs_threads_take_turns(pipeline, monkeypatch):
    write_jsonl(pipeline.folder / "more" / "a.jsonl", documents(2, 2))
    pipeline.settings["sources"].append({"name": "more", "path": "more"})
    pipeline.ingest()
    compare = _ManifestEvalVisitor.visit_equal
    monkeypatch.setattr(_ManifestEvalVisitor, "visit_equal", lambda *given: time.sleep(0.05) or compare(*given))
    write_jsonl(pipeline.lake / "a.jsonl", documents(1, 4))
    write_jsonl(pipeline.folder / "more" / "a.jsonl", documents(1, 5))
    pipeline.ingest()
    assert pipeline.column("raw", "key") == ["d4", "d5"]
