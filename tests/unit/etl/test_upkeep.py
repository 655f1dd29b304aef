"""What runs do by themselves so that a home's size follows its data. Counts of files and bytes stand in for time."""

import json
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import yaml
from pyiceberg.manifest import ManifestFile
from typer.testing import CliRunner

os.environ.setdefault("AIRFLOW_HOME", (AIRFLOW_HOME := tempfile.TemporaryDirectory()).name)

import lakemill
from lakemill.cli.main import app
from lakemill.cli.starter import write_starter_config
from lakemill.lineage.erasures import Selector
from lakemill.orchestration.airflow import build_dags
from lakemill.pipeline import garbage
from lakemill.pipeline.engine import begin_run, run_stage
from lakemill.pipeline.erasing import erase
from lakemill.pipeline.graph import stage_named, stages_until
from lakemill.pipeline.runs import Run
from lakemill.providers.loading import load_etl
from lakemill.storage.fencing import LeaseLost
from lakemill.storage.local import LocalLocation
from lakemill_etl.ingestion import lake, ledger
from lakemill_etl.lineage import search
from lakemill_etl.lineage.fates import trace_document
from lakemill_etl.lineage.retired import retired_files
from lakemill_etl.maintenance import compaction
from lakemill_etl.maintenance.expiry import expire
from lakemill_etl.tables.store import Tables
from support.etl import KEEP_ALL, Pipeline, documents, without_spark, write_jsonl

INFRA = Path(__file__).parents[3] / "infra"


class Scheduled(Pipeline):
    """A pipeline that is run through the engine, as a schedule runs it."""

    def __init__(self, folder, **settings):
        source = {"name": "docs", "path": "lake", "id_field": "id", "on_delete": "drop"}
        super().__init__(folder, sources=[source], curate=KEEP_ALL, ingest={"max_rejected_share": 1}, **settings)

    def tick(self, until="ingest_stream"):
        return lakemill.run(self.home.config, until=until)

    def add(self, number, first=None):
        """Write a file of two documents and a row that is rejected."""
        write_jsonl(self.lake / f"{number:03}.jsonl", [*documents(2, first or 2 * number), {"text": ""}])

    def age(self, count):
        """Ingest files one at a time with no upkeep, as the first release did."""
        for number in range(count):
            self.add(number)
            self.ingest()
        return self

    def table(self, name="raw"):
        return Tables(self.home).load(name)

    def files(self, pattern):
        return [file for file in (self.folder / ".lakemill").glob(pattern) if file.is_file()]

    def size(self):
        return sum(file.stat().st_size for file in self.files("**/*"))

    def in_lake(self):
        """The documents as the lake's files have them now."""
        rows = (
            (f"{file.name}:{line}", json.loads(row)["text"])
            for file in self.lake.iterdir()
            for line, row in enumerate(file.read_text().splitlines(), 1)
        )
        return sorted(row for row in rows if row[1])

    def in_raw(self):
        return sorted((row["origin"], row["text"]) for row in self.rows("raw"))


@pytest.fixture(autouse=True)
def ingesting_in_this_process(monkeypatch):
    """These tests make hundreds of ingests, and Spark's part in them is tested elsewhere."""
    monkeypatch.setattr(lake, "run_each", lambda settings, title, function, tasks: list(map(function, tasks)))


def upkeep(result):
    return result.stages["prepare"].summary.partition("upkeep: ")[2]


def take_over(home, name):
    """Leave a lease as another process does that has taken it from a stalled holder, and then finished."""
    Path(home.lease_file(name).uri).write_text("null")


def test_an_idle_run_over_20_000_files_stores_under_20_kb(tmp_path):
    pipeline = Scheduled(tmp_path)
    for number in range(20_000):
        (pipeline.lake / f"{number}.txt").write_text(f"Document {number}")
    pipeline.tick()
    before = pipeline.size()
    assert pipeline.tick().status == "up_to_date"
    assert pipeline.size() - before < 20_000


def test_idle_runs_are_cleared_with_their_listings_and_push_out_no_run_that_did_something(tmp_path):
    pipeline = Scheduled(tmp_path, keep={"runs": 3})
    pipeline.add(0)
    worked = pipeline.tick().run_id
    for number in range(8):  # files of no known format change the listing, and nothing else
        (pipeline.lake / f"{'x' * 240}{number}.png").write_bytes(b"")
        last = pipeline.tick()
    assert last.status == "up_to_date" and "cleared 1 old run records" in upkeep(last)
    runs = Run.newest_first(pipeline.home)
    assert (len(runs), runs[-1].spec.run_id) == (4, worked)
    assert len(pipeline.files("pipelines/test/pins/*")) == 3


@pytest.mark.parametrize("change", ["new files", "edits"])
def test_nothing_grows_with_the_number_of_ingests(tmp_path, change):
    pipeline, counts = Scheduled(tmp_path, keep={"runs": 5}), []
    for number in range(44):
        pipeline.add(number if change == "new files" else 0, first=2 * number)
        pipeline.tick()
        kinds = ["**/*.parquet", "**/*.avro", "**/*.metadata.json", "**/ledger-*", "**/run.json"]
        current = (pipeline.table(name) for name in ("raw", "rejects"))
        counts.append(
            {kind: len(pipeline.files(kind)) for kind in kinds}
            | {"snapshots": len(pipeline.table().snapshots())}
            | {"manifests": sum(len(table.current_snapshot().manifests(table.io)) for table in current)}
        )
    for kind in counts[0]:
        early, late = (max(each[kind] for each in part) for part in (counts[:22], counts[22:]))
        assert late <= 1.25 * early + 2, f"{kind}: {[each[kind] for each in counts]}"
    assert len(pipeline.files("pipelines/test/pins/*")) <= 5 and pipeline.in_raw() == pipeline.in_lake()
    if change == "edits":
        assert {trace_document(pipeline.home, f"d{number}").fate for number in range(0, 86, 17)} == {"replaced"}


def test_merging_changes_no_answer_and_later_edits_deletes_and_erasures_find_the_merged_rows(tmp_path):
    pipeline = Scheduled(tmp_path).age(11)
    pipeline.add(11, first=0)  # copies, so that the order of a trace's rows matters
    pipeline.ingest()
    home = pipeline.home

    def state():
        traces = [trace_document(home, name) for name in ("d0", "d7", "005.jsonl:3")]
        content = ledger.stored_ledger(home, "docs").content_id
        return content, traces, pipeline.rows("raw"), pipeline.rows("rejects")

    with mock.patch("lakemill.pipeline.prepare.keep_up", return_value=""):
        curated = pipeline.tick("curate").stages["curate"]
    before = state()
    with without_spark():
        merging, after = pipeline.tick("curate"), pipeline.tick("curate")
    assert "merged 24 small files" in upkeep(merging) and state() == before
    for result in (merging, after):
        assert (result.status, result.stages["curate"].outputs) == ("up_to_date", curated.outputs)
        assert not result.stages["ingest_lake"].outputs["new_data"]
    assert [len(Tables(home).parts(pipeline.table(name))) for name in ("raw", "rejects")] == [1, 1]
    assert len(pipeline.table().scan(snapshot_id=curated.outputs["raw_snapshot_id"]).to_arrow()) == 24

    write_jsonl(pipeline.lake / "003.jsonl", documents(1, 500))
    (pipeline.lake / "004.jsonl").unlink()
    pipeline.tick()
    assert pipeline.in_raw() == pipeline.in_lake()
    assert pipeline.column("rejects", "origin") == [f"{n:03}.jsonl:3" for n in range(12) if n not in (3, 4)]
    assert erase(home, Selector("doc", "d10"), "asked").documents == 1
    assert pipeline.in_raw() == [row for row in pipeline.in_lake() if row[0] != "005.jsonl:1"]
    (pipeline.lake / "005.jsonl").unlink()
    pipeline.tick()
    assert pipeline.in_raw() == pipeline.in_lake()


def test_a_key_still_names_its_earlier_text_after_that_has_moved_to_another_key(tmp_path):
    pipeline = Scheduled(tmp_path)
    for rows in ([("a", "first")], [("a", "second"), ("b", "first")]):
        write_jsonl(pipeline.lake / "0.jsonl", [{"id": key, "text": text} for key, text in rows])
        pipeline.ingest()
    before = trace_document(pipeline.home, "a")
    expire(pipeline.home, set(), dry_run=False)
    assert len(before.others) == 1 and trace_document(pipeline.home, "a") == before


def test_the_names_of_replaced_documents_are_merged_too(tmp_path):
    pipeline = Scheduled(tmp_path)
    for number in range(13):
        pipeline.add(0, first=2 * number)
        pipeline.ingest()
        expire(pipeline.home, set(), dry_run=False)
    assert len(retired_files(Tables(pipeline.home))) == 3
    assert {trace_document(pipeline.home, f"d{number}").fate for number in range(24)} == {"replaced"}


def test_tracing_and_erasing_read_no_manifest_once_for_each_snapshot(tmp_path):
    pipeline, reads, fetch = Scheduled(tmp_path).age(30), Counter(), ManifestFile.fetch_manifest_entry

    def counted(manifest, *arguments, **options):
        reads[manifest.manifest_path] += 1
        return fetch(manifest, *arguments, **options)

    with mock.patch.object(ManifestFile, "fetch_manifest_entry", counted):
        trace_document(pipeline.home, "d0")
        assert reads.total() < 2 * 30
        reads.clear()
        erase(pipeline.home, Selector("doc", "d0"), "asked")
    assert max(reads.values()) < 20 and reads.total() < 12 * 30
    assert "Document 0 " not in str(pipeline.in_raw())


def test_a_trace_outlasts_a_merge_that_deletes_the_files_it_has_listed(tmp_path):
    pipeline, read, collected = Scheduled(tmp_path).age(10), search.search_each, []

    def overtaken(tables, files, *arguments, **options):
        if files and not collected:
            collected.append(garbage.collect(pipeline.home, dry_run=False))
        return read(tables, files, *arguments, **options)

    with mock.patch.object(search, "search_each", overtaken):
        assert load_etl().trace_document(pipeline.home, "d0").origin == "000.jsonl:1"
    assert collected[0].merged_files == 20


def test_gc_merges_and_frees_at_once_and_a_run_takes_a_long_backlog_in_steps(tmp_path, monkeypatch):
    pipeline = Scheduled(tmp_path).age(12)
    monkeypatch.setattr(compaction, "_BRIEF_BYTES", 1)
    assert "merged 12 small files" in upkeep(pipeline.tick())
    assert len(pipeline.files("**/raw/**/*.parquet")) == 13  # a reader of the table may still want the old ones
    assert garbage.collect(pipeline.home, dry_run=False).merged_files == 12
    assert len(pipeline.files("warehouse/**/*.parquet")) == 2
    assert pipeline.in_raw() == pipeline.in_lake()


def test_a_run_that_stopped_long_ago_can_go_on_and_expired_results_leave_the_cache(tmp_path):
    pipeline = Scheduled(tmp_path, keep={"versions": 1}).age(3)
    pipeline.settings["curate"] = KEEP_ALL | {"validation_fraction": 0.5}
    stopped = begin_run(pipeline.home.config, "stopped", until="curate")
    for stage in stages_until("ingest_stream"):
        run_stage(stopped, stage)
    for file in Path(stopped.folder.uri).rglob("*"):
        os.utime(file, (time.time() - 7 * 86400,) * 2)
    for number in range(3, 16):
        pipeline.add(number)
        pipeline.tick("curate" if number < 6 else "ingest_stream")
    assert len(pipeline.files("pipelines/test/stages/curate/*/manifest.json")) == 1
    assert len(pipeline.table("curated").snapshots()) == 1
    assert run_stage(stopped, stage_named("curate")).outcome.outputs["kept"] == 6


@pytest.mark.parametrize(("lease", "holder"), [("curate", "curate"), ("tables", "stream")])
def test_a_busy_lease_puts_upkeep_off_and_the_summary_says_so(tmp_path, lease, holder):
    pipeline = Scheduled(tmp_path).age(10)
    with ThreadPoolExecutor(1) as other:  # a thread of its own holds the lease
        held = pipeline.home.lease(lease, "other work")
        other.submit(held.__enter__).result()
        printed = CliRunner().invoke(app, ["run", "--until", "prepare", "-c", str(pipeline.save())])
        other.submit(held.__exit__, None, None, None).result()
    assert printed.exit_code == 0 and f"upkeep  skipped what is in use by {holder}" in printed.stdout
    assert "merged 20 small files" in upkeep(pipeline.tick())


def test_upkeep_that_fails_does_not_fail_the_run_and_changes_no_table(tmp_path):
    pipeline = Scheduled(tmp_path).age(10)
    with mock.patch.object(compaction, "merged", side_effect=OSError(28, "No space left on device")):
        result = pipeline.tick()
    assert result.status == "up_to_date" and "skipped tidying: The disk is full" in upkeep(result)
    assert pipeline.in_raw() == pipeline.in_lake()


def test_upkeep_deletes_nothing_from_a_home_that_fails_its_checks(tmp_path):
    pipeline = Scheduled(tmp_path, keep={"runs": 1, "auto_gc": True})
    pipeline.add(0)
    pipeline.tick()
    pipeline.age(10)
    [record] = pipeline.files("**/stages/ingest_lake.json")
    record.write_text("{")
    before = set(pipeline.files("**/*"))
    result = pipeline.tick()
    assert result.status == "up_to_date" and "skipped" in upkeep(result) and str(record) in upkeep(result)
    assert before <= set(pipeline.files("**/*"))


@pytest.mark.parametrize("lease", ["ingest_lake", "tables"])
def test_a_gc_that_stalls_past_its_leases_deletes_nothing_that_a_later_writer_wrote(tmp_path, lease):
    pipeline, walk = Scheduled(tmp_path).age(2), LocalLocation.walk
    later = Path(Tables(pipeline.home).data("raw").uri, "later", "docs.parquet")

    def stalling(location):
        if location.name == "raw":
            take_over(pipeline.home, lease)
            later.parent.mkdir(exist_ok=True)
            later.write_bytes(b"not committed yet")
        return walk(location)

    with mock.patch.object(LocalLocation, "walk", stalling), pytest.raises(LeaseLost):
        garbage.collect(pipeline.home, dry_run=False)
    assert later.exists()


def test_a_gc_that_stalls_leaves_a_later_trainings_checkpoints(tmp_path):
    pipeline, walk = Scheduled(tmp_path).age(1), LocalLocation.walk
    checkpoint = pipeline.home.stages / "train" / "abc" / "work" / "checkpoints" / "10"
    checkpoint.write_bytes(b"old")

    def stalling(location):
        if "/train/" in location.uri:
            take_over(pipeline.home, "train")
        return walk(location)

    with mock.patch.object(LocalLocation, "walk", stalling), pytest.raises(LeaseLost):
        garbage.collect(pipeline.home, dry_run=False)
    assert checkpoint.exists()


def test_runs_collect_garbage_only_if_told_to_and_spare_the_training_that_they_may_resume(tmp_path):
    pipeline = Scheduled(tmp_path).age(1)
    old, last = (pipeline.home.stages / "train" / name / "work" / "checkpoints" / "10" for name in ("a", "b"))
    for file in (old, last):
        file.write_bytes(b"weights")
    os.utime(old.uri, (0, 0))
    assert upkeep(pipeline.tick()) == "" and old.exists()
    pipeline.settings["keep"] = {"auto_gc": True}
    assert "freed" in upkeep(pipeline.tick())
    assert (old.exists(), last.exists()) == (False, True)
    pipeline.tick()
    with mock.patch.object(garbage, "Registry", side_effect=AssertionError("nothing has changed")):
        assert upkeep(pipeline.tick()) == ""


def test_init_turns_automatic_gc_on(tmp_path):
    assert lakemill.load_config(write_starter_config(tmp_path, None)).keep.auto_gc


def airflow_command(config):
    [first] = build_dags(config)["test_ingest"].roots
    return first.command("scheduled", {})


def step_functions_command(config):
    machine = json.loads((INFRA / "aws" / "state-machine.json").read_text())
    begin = machine["States"][machine["States"][machine["StartAt"]]["Default"]]
    job = machine["States"][begin["Next"]]["Parameters"]
    resources = yaml.safe_load((INFRA / "aws" / "template.yaml").read_text())["Resources"]
    values = {"Ref::stage": job["Parameters"]["stage"], "Ref::run_id": "scheduled", "Ref::config": str(config)}
    values["Ref::form"] = begin["Parameters"]["form"]
    command = resources[job["JobDefinition"].strip("${}")]["Properties"]["ContainerProperties"]["Command"]
    return [values.get(word, word) for word in command]


def cron_job_command(config):
    *_, cron_job = yaml.safe_load_all((INFRA / "kubernetes" / "pipeline.yaml").read_text())
    [container] = cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    words = [*container.get("command", []), *container.get("args", [])]
    return [*(str(config) if word.endswith(".yaml") else word for word in words), "--until=ingest_stream"]


@pytest.mark.parametrize("command", [airflow_command, step_functions_command, cron_job_command])
def test_each_orchestrators_first_command_does_the_upkeep(tmp_path, command):
    pipeline = Scheduled(tmp_path, keep={"runs": 1}).age(10)
    with mock.patch("lakemill.pipeline.prepare.keep_up", return_value=""):
        pipeline.tick(), pipeline.tick()
    done = CliRunner().invoke(app, command(pipeline.save())[1:])
    assert done.exit_code == 0, done.output
    assert len(Tables(pipeline.home).parts(pipeline.table())) == len(Run.newest_first(pipeline.home)) == 1
