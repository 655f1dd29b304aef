"""Real processes that are stopped with SIGSTOP until their leases have expired, and then continued."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from lakemill.pipeline.engine import rejoin_run, run_stage
from lakemill.pipeline.graph import stage_named
from lakemill.pipeline.runs import Run
from lakemill.storage.leases import live_holder
from lakemill_etl.maintenance.expiry import expire
from lakemill_etl.tables.store import Tables
from support.etl import Pipeline, documents, write_jsonl
from support.kafka import Topic
from support.processes import kill_tree, wait_for
from support.sparkless import sparkless

# `lakemill` with short leases. It stops itself when a function first returns after `raw` has got a new data file.
STALLING = """
import pathlib, pkgutil, signal, sys
from lakemill.cli.main import main
from lakemill.storage import leases

leases.LIFETIME_SECONDS = 2
owner, _, name = sys.argv.pop(1).rpartition(".")
owner = pkgutil.resolve_name(owner)
original, files = getattr(owner, name), lambda: set(pathlib.Path().glob(".lakemill/warehouse/*/raw/data/*/*"))
before = files()
def stall(*arguments, **options):
    result = original(*arguments, **options)
    if files() - before:
        setattr(owner, name, staticmethod(original) if name == "_write_metadata" else original)
        signal.raise_signal(signal.SIGSTOP)
    return result
setattr(owner, name, staticmethod(stall) if name == "_write_metadata" else stall)
main()
"""
LAST_MOMENT = "pyiceberg.catalog.sql:SqlCatalog._write_metadata"  # past every check: only the UPDATE is left


@contextmanager
def stalled(pipeline, where, *arguments):
    command = [sys.executable, "-c", STALLING, where, *arguments, "-c", pipeline.save()]
    process = subprocess.Popen(command, cwd=pipeline.folder, stderr=subprocess.PIPE, text=True)
    try:
        wait_for(lambda: process.poll() is not None or psutil.Process(process.pid).status() == "stopped", "the stall")
        assert process.poll() is None, process.stderr.read()
        wait_for(lambda: not any(map(live_holder, pipeline.home.leases.children())), "its leases to expire")
        yield process
    finally:
        kill_tree(process)
        process.stderr.close()


def data_files(pipeline):
    return [info.uri for info in Tables(pipeline.home).data("raw").walk()]


def collect_garbage(pipeline):
    with pipeline.home.lease("ingest_lake", "gc", wait=False):
        expire(pipeline.home, {Tables(pipeline.home).load("raw").metadata.current_snapshot_id}, dry_run=False)


def test_a_stream_that_wakes_after_gc_deleted_its_file_reads_the_messages_again(tmp_path):
    with Topic() as topic:
        pipeline = Pipeline(tmp_path, sources=[{"name": "feed", "kafka": topic.settings}])
        pipeline.settings["ingest"] = {"commit_seconds": 0.1}
        pipeline.stage("ingest_stream")
        topic.send([(0, None, json.dumps(row).encode()) for row in documents(5)])
        with stalled(pipeline, LAST_MOMENT, "stream") as process:
            assert data_files(pipeline)
            collect_garbage(pipeline)
            assert not data_files(pipeline)
            process.send_signal(signal.SIGCONT)
            wait_for(lambda: process.poll() is not None or pipeline.rows("raw"), "the rows")
            process.terminate()
            assert process.wait() == 0, process.stderr.read()
    assert pipeline.column("raw", "text") == [row["text"] for row in documents(5)]


@pytest.mark.parametrize("where", [LAST_MOMENT, "lakemill_etl.ingestion.lake:LakeUpdate.check"])
def test_a_run_that_wakes_after_gc_and_its_retry_changes_nothing(tmp_path, where):
    pipeline = Pipeline(tmp_path)
    write_jsonl(pipeline.lake / "a.jsonl", documents(5))
    with stalled(pipeline, where, "run", "--until", "ingest_lake") as process:
        collect_garbage(pipeline)
        assert not data_files(pipeline)
        run = rejoin_run(pipeline.home.config, Run.newest_first(pipeline.home)[0].spec.run_id)
        if retried := where != LAST_MOMENT:  # a retry's commit would make the stalled one conflict by itself
            with sparkless():
                run_stage(run, stage_named("ingest_lake"))
        records = run.records()
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 1
        assert "expired and another run took over" in process.stderr.read()
    assert run.records() == records and run.result().status == ("succeeded" if retried else "failed")
    assert len(pipeline.rows("raw")) == 5 * retried
    with sparkless():
        pipeline.ingest()
    assert pipeline.column("raw", "text") == [row["text"] for row in documents(5)]
