"""The present code takes over a home that a release has built. Each test starts from the home as it was left."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from support.duck import iceberg_rows
from support.forensics import files_holding
from support.kafka import Topic
from support.pipelines import write_documents
from support.processes import wait_for
from support.release.code import RELEASES, Code
from support.release.prose import text, texts

STAGES = ("ingest_lake", "ingest_stream", "curate", "fit_tokenizer", "tokenize")
STAGES += ("train", "evaluate", "register", "promote")
SETTINGS = {
    "name": "old",
    "curate": {"validation_fraction": 0.1},
    "tokenizer": {"vocab_size": 512},
    "model": {"layers": 1, "hidden": 32, "heads": 2},
    "train": {"steps": 40, "seq_len": 64, "micro_batch": 16, "lr": 0.01, "checkpoint_every": 150},
    "evaluate": {"prompts": ["Mary"]},
    "retrain": {"mode": "continue", "allow_erased_parent": True},
}
LONGER = "--set=train.steps=300"
ERASED_BY_THE_RELEASE, ERASED_NOW = "Oyelaran-Voss", "Ishikawa-Brandt"
QUESTIONS = [
    *(("trace", "doc", key) for key in ("first-0", "first-1", "first-120", "second-0", "feed-3", "feed-50", "named-4")),
    *(("trace", "step", step, f"--model={version}") for step in (1, 17, 40) for version in (1, 2)),
    *(("trace", "model", version) for version in (1, 2)),
    *(("data", "dump", table) for table in ("raw", "rejects", "curated", "dropped")),
    ("models", "list"),
    ("models", "history"),
    ("status",),
    ("erase", f"--contains={ERASED_NOW}"),
]
# The release told the user to retrain after an erasure, which a run now does by itself.
ADVICE_THEN = "Replace them with: lakemill run --set retrain.mode=scratch"
ADVICE_NOW = "The next `lakemill run` replaces an affected champion."
COLLECTIONS = [("gc", "--dry-run"), ("gc", "--dry-run", "--set=keep={versions: 1, runs: 1}")]


class ReleasedHome:
    """Two versions, the second continued; a lake and a topic; an erasure; and a training that was stopped halfway."""

    def __init__(self, release, present, folder, topic):
        self.release, self.present, self.topic = release, present, topic
        self.folder, self._saved = folder / "pipeline", folder / "saved"
        self.home = self.folder / ".lakemill"
        self._write_first_inputs()
        with release.shell(self.folder) as lakemill:
            self.runs = [lakemill("run")]
            self.erasure = lakemill("erase", f"--contains={ERASED_BY_THE_RELEASE}", "--yes")
            write_documents(self.folder / "lake" / "second.jsonl", texts(200, 260))
            self.send(40, 60)
            self.runs.append(lakemill("run"))
            self._stop_a_training(lakemill)
            self.answers = {question: lakemill(*question) for question in QUESTIONS + COLLECTIONS}
            self.answers |= {("status", run["run_id"]): run for run in self.answers["status",]["runs"]}
            shutil.copytree(self.folder, self._saved)
            forced = lakemill("run", LONGER, "--force=train", "--until=train")
            assert outputs(forced, "train")["resumed_from"] is None
            self.undisturbed = trained(forced)

    def _write_first_inputs(self):
        lake = self.folder / "lake"
        write_documents(lake / "first.jsonl", [*texts(0, 120), text(0), "Too short."])
        named = [f"By {name}. {text(f'{name} {n}')}" for name in (ERASED_BY_THE_RELEASE, ERASED_NOW) for n in range(3)]
        write_documents(lake / "named.jsonl", named)
        (lake / "broken.jsonl").write_text("{broken\n")
        sources = [{"name": "docs", "path": "lake", "id_field": "id"}, {"name": "feed", "kafka": self.topic.settings}]
        (self.folder / "lakemill.yaml").write_text(yaml.safe_dump(SETTINGS | {"sources": sources}))
        self.send(0, 40)

    def _stop_a_training(self, lakemill):
        checkpoints = "pipelines/old/stages/train/*/work/checkpoints/step-00000150"
        lakemill.begin("run", LONGER)
        wait_for(lambda: any(self.home.glob(checkpoints)) or not lakemill.is_busy(), "step 150", 600, pause=0.01)
        lakemill.terminate()
        lakemill.finish(status=75)

    def send(self, start, stop):
        values = {n: json.dumps({"text": text(f"message {n}")}).encode() for n in range(start, stop)}
        self.topic.send([(n % 2, f"feed-{n}".encode(), value) for n, value in values.items()])

    def restore(self):
        """Put the copy back at the same place, where it needs no adoption."""
        shutil.rmtree(self.folder)
        shutil.copytree(self._saved, self.folder)

    @contextmanager
    def taken_over(self):
        self.restore()
        with self.present.shell(self.folder) as lakemill:
            yield lakemill


@pytest.fixture(scope="module", params=RELEASES)
def old(request, tmp_path_factory):
    release = Code.released(request.param, tmp_path_factory.mktemp("release"))
    present = Code.present(tmp_path_factory.mktemp("present"))
    with Topic() as topic:
        yield ReleasedHome(release, present, tmp_path_factory.mktemp("home"), topic)


def outputs(result, stage):
    return result["stages"][stage]["outputs"]


def ran(result):
    return [name for name in STAGES if result["stages"][name]["status"] == "ran"]


def trained(result):
    """The weights, and every step's loss."""
    train = outputs(result, "train")
    losses = [json.loads(line)["loss"] for line in Path(train["metrics"]).read_text().splitlines()]
    return Path(train["export"], "model.safetensors").read_bytes(), losses


def as_released(now, then):
    """`now` without the fields that were added since `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_released(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_released, now, then))
    return now


def assert_same_answers(old, lakemill, questions):
    for question in questions:
        then = json.loads(json.dumps(old.answers[question]).replace(ADVICE_THEN, ADVICE_NOW))
        assert as_released(lakemill(*question), then) == then, question


def versions(lakemill):
    return [(row["version"], row["parent"]) for row in lakemill("models", "list")]


def test_the_home_is_the_work_of_the_released_code_alone_and_holds_all_that_it_should(old):
    old.release.assert_no_other_code_ran()
    listed = [(row["version"], row["parent"], row["aliases"]) for row in old.answers["models", "list"]]
    assert listed == [(1, None, []), (2, 1, ["champion"])]
    assert [outputs(run, "ingest_stream")["accepted"] for run in old.runs] == [40, 20]
    assert (old.erasure["documents"], old.erasure["affected_models"]) == (3, [1])
    assert [run["status"] for run in old.answers["status",]["runs"]] == ["failed", "succeeded", "succeeded"]
    assert old.answers[COLLECTIONS[1]]["freed_bytes"] > old.answers[COLLECTIONS[0]]["freed_bytes"]


def test_it_gives_the_same_answers_and_is_up_to_date_before_and_after_gc(old):
    with old.taken_over() as lakemill:
        assert_same_answers(old, lakemill, old.answers)
        for _ in ("before", "after"):
            result = lakemill("run")
            assert (result["status"], ran(result)) == ("up_to_date", [])
            for stage in ("curate", "fit_tokenizer", "tokenize"):
                assert as_released(outputs(result, stage), outputs(old.runs[1], stage)) == outputs(old.runs[1], stage)
            assert versions(lakemill) == [(1, None), (2, 1)]
            lakemill("gc")


def test_the_stopped_training_survives_gc_and_resumes_to_the_weights_of_an_undisturbed_one(old):
    with old.taken_over() as lakemill:
        freed, planned = lakemill("gc", "--set=keep={versions: 1, runs: 1}"), old.answers[COLLECTIONS[1]]
        assert (freed["kept_versions"], freed["freed_bytes"] > 0) == (planned["kept_versions"], True)
        assert_same_answers(old, lakemill, [question for question in QUESTIONS if question[0] == "trace"])
        result = lakemill("run", LONGER)
        assert ran(result) == ["train", "evaluate", "register", "promote"]
        assert 150 <= outputs(result, "train")["resumed_from"] < 300
        assert trained(result) == old.undisturbed
        assert versions(lakemill) == [(1, None), (2, 1), (3, 2)]


def test_an_erasure_reaches_all_that_the_release_stored_and_names_its_models(old):
    with old.taken_over() as lakemill:
        assert len(files_holding(old.home, ERASED_NOW)) >= 3  # raw, curated and a shard
        result = lakemill("erase", f"--contains={ERASED_NOW}", "--yes")
        assert (result["documents"], result["affected_models"]) == (3, [1, 2])
        assert files_holding(old.home, ERASED_NOW) == []
        assert lakemill("trace", "model", 1)["erasures"] == [old.erasure["erasure"], result["erasure"]]
        shutil.copy(old.folder / "lake" / "named.jsonl", old.folder / "lake" / "again.jsonl")
        after = lakemill("run", "--until=tokenize")
        assert outputs(after, "ingest_lake")["reasons"] == {"erased": 6}
        assert outputs(after, "curate")["kept"] == outputs(old.runs[1], "curate")["kept"] - 3
        assert files_holding(old.home, ERASED_NOW) == files_holding(old.home, ERASED_BY_THE_RELEASE) == []


def test_its_tables_gain_metadata_beside_their_old_files_and_nothing_retrains(old):
    with old.taken_over() as lakemill:
        before = {table: iceberg_rows(old.home, f"old.{table}") for table in ("raw", "curated")}
        assert "metadata" not in before["raw"][0].keys() | before["curated"][0].keys()
        result = lakemill("run", "--set=sources[0].metadata=[id]")
        assert (result["status"], ran(result)) == ("up_to_date", ["ingest_lake", "curate"])
        for table, then in before.items():
            now = iceberg_rows(old.home, f"old.{table}")
            assert as_released(now, then) == then
            kept = [json.dumps({"id": row["key"]}, separators=(",", ":")) * (row["source"] == "docs") for row in now]
            assert [row["metadata"] or "" for row in now] == kept  # the topic's files are still the release's
        trace = lakemill("trace", "model", 2, "--by=id")
        uses, feed = trace["metadata"]["id"], trace["sources"]["feed"]
        assert [use["tokens"] for use in uses if use["missing"] == "not kept"] == [feed["tokens"]]
        assert lakemill("erase", "--where=id = 'second-3' OR key = 'feed-3'", "--yes")["documents"] == 2
        assert lakemill("verify")["ok"]


def test_it_passes_verify_and_survives_a_move_without_its_registry(old):
    old.restore()
    moved = old.folder.rename(old.folder.with_name("moved"))
    try:
        (moved / old.home.relative_to(old.folder) / "mlflow" / "mlflow.db").unlink()
        with old.present.shell(moved) as lakemill:
            repaired = lakemill("repair", "--yes", "--deep")
            assert (len(repaired["mended"]), repaired["ok"]) == (2, True)  # its place, and the registry
            assert versions(lakemill) == [(1, None), (2, 1)]
            assert [row["erased"] for row in lakemill("models", "list")] == [True, True]  # 2 continued from 1
            assert lakemill("run")["status"] == "up_to_date"
    finally:
        moved.rename(old.folder)


def test_a_run_that_the_release_prepared_is_finished_stage_by_stage_and_continues_from_the_champion(old):
    """This comes last, since what it sends to the topic cannot be taken back."""
    old.restore()
    write_documents(old.folder / "lake" / "third.jsonl", texts(300, 340))
    old.send(60, 70)
    with old.release.shell(old.folder) as lakemill:
        lakemill("stage", "prepare", "--run-id=in flight", "--set=train.steps=30")
    write_documents(old.folder / "lake" / "too late.jsonl", texts(400, 405))
    old.send(70, 73)

    with old.present.shell(old.folder) as lakemill:
        assert lakemill("status", "in flight")["status"] == "unfinished"
        for stage in STAGES:
            lakemill("stage", stage, "--run-id=in flight")
        result = lakemill("status", "in flight")
        assert (result["status"], ran(result)) == ("succeeded", [name for name in STAGES if name != "fit_tokenizer"])
        assert [outputs(result, stage)["accepted"] for stage in ("ingest_lake", "ingest_stream")] == [40, 10]
        losses, from_scratch = trained(result)[1], trained(old.runs[0])[1]
        assert (len(losses), losses[0] < from_scratch[0] / 2) == (30, True)
        assert lakemill("trace", "model", 3)["ancestors"] == [2, 1]

        write_documents(old.folder / "lake" / "fourth.jsonl", texts(500, 520))
        lakemill("models", "promote", 2, "--allow-erased")
        result = lakemill("run")
        assert [outputs(result, stage)["accepted"] for stage in ("ingest_lake", "ingest_stream")] == [25, 3]
        assert trained(result)[1][0] < from_scratch[0] / 2
        assert versions(lakemill)[2:] == [(3, 2), (4, 2)]
    old.present.assert_no_other_code_ran()
