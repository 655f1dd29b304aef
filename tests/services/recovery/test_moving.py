"""A home that is copied, moved, or restored from a backup."""

import json
import shutil
import signal
import subprocess
import sys
import threading
import time

import mlflow.pyfunc
import pytest

from lakemill.errors import LakemillError
from support.damage import Project, forget_open_files
from support.forensics import files_holding
from support.kafka import Topic
from support.pipelines import mlflow_client, paragraphs, write_documents


def works_alone(project, rows, traced):
    """The home is up to date, answers as it did, and goes on to a third version."""
    assert project.cli("verify", "--deep")["ok"]
    assert project.run().status == "up_to_date"
    assert project.rows() == rows
    assert project.cli("trace", "doc", "first-5") == traced
    for name in ("raw", "curated"):
        table = project.table(name)
        assert all(table.scan(snapshot_id=each.snapshot_id).to_arrow() for each in table.snapshots())
    source = mlflow_client(project.config).get_model_version("small", "2").source
    assert source.startswith(project.home.as_uri())
    return source


def test_a_copy_never_touches_the_original_and_works_once_adopted(project, rows, tmp_path):
    traced, before = project.cli("trace", "doc", "first-5"), project.files()
    copy = project.copy_to(tmp_path / "100% a copy")
    untouched = copy.files()
    for command in (["run"], ["stream"], ["gc"], ["erase", "--doc", "first-5", "--yes"], ["models", "promote", "1"]):
        with pytest.raises(LakemillError, match="lakemill repair --yes"):
            copy.cli(*command)
    assert copy.files() == untouched
    assert str(project.home) in copy.cli("verify", status=1)["problems"][0]["what"]

    assert copy.cli("repair", "--yes")["lost"] == []
    works_alone(copy, rows, traced)
    write_documents(copy.folder / "lake/third.jsonl", paragraphs()[200:230])
    result = copy.run()
    assert result.stages["prepare"].summary.startswith("continuing from version 2")
    assert result.stages["register"].outputs["version"] == 3
    copy.cli("erase", "--doc", "first-5", "--yes")
    copy.cli("gc")
    assert copy.cli("verify")["ok"]
    assert project.files() == before


def test_a_moved_project_keeps_the_rows_of_files_that_had_left_its_lake(project, rows, tmp_path):
    traced = project.cli("trace", "doc", "first-5")
    forget_open_files()
    moved = Project(project.folder.rename(tmp_path / "moved"))
    moved.cli("repair", "--yes")
    source = works_alone(moved, rows, traced)
    assert mlflow.pyfunc.load_model(source).predict(["The"], params={"max_new_tokens": 2})
    assert not project.folder.exists()
    assert all("/repairs/" in file for file in files_holding(moved.home, str(project.home)))


def test_a_copy_does_not_take_over_the_originals_registry_server(project, tmp_path):
    project.change_config(mlflow={"tracking_uri": f"sqlite:///{tmp_path}/shared.db"})
    shutil.copy(project.home / "mlflow/mlflow.db", tmp_path / "shared.db")
    project.run(until="prepare")
    copy = project.copy_to(tmp_path / "copy")
    assert "has the same mlflow.tracking_uri" in copy.cli("repair", "--yes", status=1)["problems"][0]["remedy"]


def test_a_backup_beside_a_stream_restores_to_each_message_once(project, rows, tmp_path):
    texts = paragraphs()[200:]
    with Topic() as busy:
        source = {"name": "busy", "kafka": busy.settings}
        sources = [*project.settings()["sources"], source]
        project.change_config(sources=sources, ingest={"commit_seconds": 0.05})
        stream = subprocess.Popen([sys.executable, "-m", "lakemill", "stream", "-c", project.config])
        sender = threading.Thread(
            target=lambda: [(busy.send([(0, None, json.dumps({"text": t}))]), time.sleep(0.02)) for t in texts[:150]]
        )
        try:
            busy.send([(0, None, json.dumps({"text": texts[150]}))])
            deadline = time.monotonic() + 120
            while "lakemill.source.busy" not in project.table("raw").properties:
                assert stream.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
            sender.start()
            result = project.cli("backup", tmp_path / "backup")
            sender.join()
        finally:
            stream.send_signal(signal.SIGTERM)
            assert stream.wait(60) == 0
        assert "erase later" in result["notes"][0]
        with pytest.raises(LakemillError, match="not empty"):
            project.cli("backup", tmp_path / "backup")

        forget_open_files()
        shutil.rmtree(project.home)
        project.change_config(home=str(tmp_path / "backup"))
        project.home = tmp_path / "backup"
        assert project.cli("repair", "--yes", "--deep")["lost"] == []
        project.run(until="ingest_stream")
    found = project.table("raw").scan("source = 'busy'").to_arrow()["text"].to_pylist()
    assert sorted(found) == sorted(texts[:151])
    assert [row for row in project.rows()[0] if row["source"] != "busy"] == rows[0]
