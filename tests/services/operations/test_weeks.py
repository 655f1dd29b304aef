"""Several weeks in the life of a pipeline that retrains by continuing. The tests share one home and run in order."""

import json
import random
import re
from pathlib import Path

import pytest

import lakemill
from lakemill.pipeline.engine import begin_run, run_stage
from lakemill.pipeline.graph import STAGES, stage_named, stages_until
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.stage_loading import load_stage
from lakemill.registry.model_records import all_model_records
from lakemill.storage.home import Home
from support.pipelines import mlflow_client, paragraphs, write_documents, write_pipeline
from support.processes import lakemill_json


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    retrain = {"mode": "continue", "min_new_documents": 10}
    return write_pipeline(tmp_path_factory.mktemp("weeks"), 200, retrain=retrain, keep={"versions": 1})


def run(config, *overrides):
    return lakemill.run(lakemill.load_config(config, overrides))


def aliases(config):
    return {name: int(number) for name, number in mlflow_client(config).get_registered_model("small").aliases.items()}


def version(config, number):
    return mlflow_client(config).get_model_version("small", str(number))


def first_loss(result):
    return json.loads(Path(result.stages["train"].outputs["metrics"]).read_text().splitlines()[0])["loss"]


def test_week_1_the_first_model_becomes_champion(config):
    result = run(config)
    assert (result.status, aliases(config)) == ("succeeded", {"champion": 1})
    assert first_loss(result) > 6  # ln 512: it knew nothing


def test_week_2_no_new_data_or_too_little_gives_no_version(config):
    assert run(config).status == "up_to_date"
    write_documents(config.parent / "lake" / "few.jsonl", paragraphs()[200:205])
    result = run(config)
    assert (result.status, result.stages["train"].status) == ("up_to_date", "skipped")
    assert result.stages["train"].outputs["reason"].startswith("5 new documents")
    assert len(mlflow_client(config).search_model_versions()) == 1


def test_week_3_new_data_continues_from_the_champion_and_is_promoted(config):
    write_documents(config.parent / "lake" / "more.jsonl", paragraphs()[205:400])
    result = run(config, "train.steps=40")
    assert result.stages["fit_tokenizer"].status == "cached"
    assert first_loss(result) < 5.8
    assert aliases(config) == {"champion": 2}
    tags, verdict = version(config, 2).tags, result.stages["promote"].outputs
    assert (tags["parent_version"], tags["gate.verdict"]) == ("1", "promoted")
    assert float(tags["gate.least_improvement"]) > 0
    assert set(verdict["groups"]) == {"source docs", "old data", "new data"}
    assert run(config, "train.steps=40").status == "up_to_date"


def test_week_4_a_harmful_run_is_refused_once(config):
    rng = random.Random(0)
    write_documents(config.parent / "lake" / "junk.jsonl", ["".join(rng.choices("qxzj", k=400)) for _ in range(100)])
    result = run(config, "retrain.replay=0")
    assert result.stages["promote"].outputs["promoted"] is False
    assert (
        result.stages["promote"].outputs["groups"]["old data"]["challenger"]
        > 1.02 * (result.stages["promote"].outputs["groups"]["old data"]["champion"])
    )
    assert aliases(config) == {"champion": 2, "challenger": 3}
    assert "Gate: refused" in version(config, 3).description
    assert run(config, "retrain.replay=0").status == "up_to_date"
    (config.parent / "lake" / "junk.jsonl").write_text(json.dumps({"text": paragraphs()[0]}))


def test_week_5_a_rollback_holds_against_a_run_in_flight_and_against_later_runs(config):
    in_flight = begin_run(lakemill.load_config(config, ["train.steps=60"]), "in flight")
    for stage in stages_until("register"):
        run_stage(in_flight, stage)
    assert lakemill_json("models", "rollback", "--reason", "It says odd things.", "-c", config)["champion"] == 1
    verdict = run_stage(in_flight, stage_named("promote")).outcome.outputs
    assert "descends from version 2" in verdict["reason"]

    # The champion, the data and the config are now as in week 3, which made the bad model.
    again = run(config, "train.steps=40")
    assert (again.status, again.stages["register"].outputs["version"]) == ("up_to_date", 2)
    assert aliases(config) == {"champion": 1, "challenger": 4}
    last = lakemill_json("models", "history", "-c", config)[-1]
    assert (last["action"], last["previous"], last["version"], last["why"]) == ("rollback", 2, 1, "It says odd things.")


def test_week_6_a_new_config_retrains_from_the_restored_champion(config):
    run(config, "train.steps=30")
    assert version(config, 5).tags["parent_version"] == "1"
    assert aliases(config)["champion"] == 5


def test_gc_frees_old_models_and_spares_what_is_still_needed(config):
    client = mlflow_client(config)

    def checkpoints(number):
        tags = client.get_run(version(config, number).run_id).data.tags
        return [Path(uri) for key, uri in tags.items() if key.startswith("checkpoint.")]

    before = {number: checkpoints(number) for number in range(1, 6)}
    planned = lakemill_json("gc", "--dry-run", "-c", config)
    assert all(path.exists() for paths in before.values() for path in paths)
    freed = lakemill_json("gc", "-c", config)
    assert freed["by_kind"]["training"] == planned["by_kind"]["training"] > 0
    assert freed["by_kind"]["shards"] > 0
    assert freed["by_kind"]["tables"] > 0
    assert freed["kept_versions"] == [1, 4, 5]  # the rollback target, the challenger, the champion
    assert [number for number, paths in before.items() if paths and all(path.exists() for path in paths)] == [1, 4, 5]
    assert checkpoints(3) == []
    assert run(config, "train.steps=30").status == "up_to_date"


def test_every_result_declares_each_file_and_snapshot_that_its_stored_form_mentions(config):
    """`gc` trusts `in_use`, so a field that it forgot would be a file deleted under a live run."""
    home, checked = Home(lakemill.load_config(config)), set()

    def assert_declared(stored, in_use):
        text = stored.model_dump_json()
        assert set(re.findall(rf'"({re.escape(home.stages.uri)}/[^"]+)"', text)) <= in_use.files
        assert set(map(int, re.findall(r'snapshot_id":(\d+)', text))) <= in_use.snapshots

    for spec in STAGES:
        for _, record in StoredResults(home, spec.name).records():
            assert_declared(record.outcome, load_stage(spec).in_use(record.outcome))
            checked.add(spec)
    assert checked == set(STAGES)
    for record in all_model_records(home):
        assert_declared(record, record.in_use())


def test_a_freed_version_can_be_promoted_and_continued_while_gc_runs_between_the_stages(config):
    from lakemill.pipeline.garbage import collect

    lakemill_json("models", "promote", "3", "-c", config)
    live = begin_run(lakemill.load_config(config, ["train.steps=5"]), "live")
    for stage in stages_until("register"):
        run_stage(live, stage)
        collect(live.home, dry_run=False)
    assert version(config, 6).tags["parent_version"] == "3"


def test_with_automatic_gc_a_run_that_trains_nothing_frees_the_versions_that_have_aged(config):
    def whole():
        records = all_model_records(Home(lakemill.load_config(config)))
        return {record.model_id for record in records if Path(record.trained.checkpoints[-1].uri).exists()}

    lakemill_json("models", "promote", "6", "-c", config)
    before = whole()
    result = run(config, "train.steps=5", "keep.auto_gc=true")
    assert (result.status, result.stages["train"].status) == ("up_to_date", "skipped")
    assert "upkeep: freed" in result.stages["prepare"].summary and whole() < before
    assert run(config, "train.steps=5", "keep.auto_gc=true").stages["tokenize"].status == "cached"
