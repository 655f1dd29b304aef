"""Adapting a pretrained model through the whole pipeline, as a new user would. The tests share a home, in order."""

import json
import re
import shutil

import pytest
import yaml
from typer.testing import CliRunner

import lakemill
from lakemill.cli.main import app
from lakemill.cli.reports import print_closing_summary
from support.browser import chromium
from support.forensics import files_holding
from support.gate import CONTEXT, adapted, bits_per_byte, check, failed, general, questions, shouted, write_rows
from support.pipelines import mlflow_client, write_documents
from support.serving import save
from support.sparkless import sparkless

REFERENCE = general(300, 324)
MARKUP = "<script>document.title = 'ran'</script>"
QUESTIONS = [row | {"query": f"{MARKUP} {row['query']}"} for row in questions(20)]
LEAKS = [f"From a forum. {REFERENCE[0]} Thanks!", f"A quiz: {QUESTIONS[0]['query'].upper()} and so on."]
GENTLE = ["train.lr=3e-4"]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def models(config, *arguments):
    return json.loads(command("models", *arguments, "-c", config, "--json"))


def run(config, overrides=()):
    with sparkless():
        return lakemill.run(lakemill.load_config(config, overrides))


def artifact(config, result, name):
    [file] = config.parent.glob(f".lakemill/mlflow/**/{result.stages['register'].outputs['mlflow_run_id']}/*/{name}")
    return file


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapting")
    command("init", folder, "--from", save(adapted(0), folder / "base"))
    write_documents(folder / "lake" / "ours.jsonl", [*shouted(0, 150), *LEAKS])
    write_documents(folder / "general" / "general.jsonl", REFERENCE)
    write_rows(folder / "questions.jsonl", QUESTIONS)
    config = folder / "lakemill.yaml"
    written = yaml.safe_load(config.read_text())
    assert (written["model"], written["train"]["seq_len"]) == ({"from": "./base"}, CONTEXT)
    written["curate"] = {"filters": "none", "dedup": "exact", "validation_fraction": 0.2}
    written["train"]["steps"] = 8
    written["evaluate"] = {"reference": ["general/"], "tasks": [{"name": "case", "path": "questions.jsonl"}]}
    config.write_text(yaml.safe_dump(written))
    return config


def test_the_base_model_is_scored_before_anything_is_curated(config):
    scores = models(config, "score", "base")
    assert scores["reference"] == pytest.approx(bits_per_byte(adapted(0), REFERENCE), rel=1e-5)
    assert (scores["bits_per_byte"], set(scores["tasks"]["case"])) == (None, {"acc", "acc_norm"})
    folder = save(adapted(1), config.parent / "forgetful")
    forgetful = models(config, "compare", "base", folder, "--html", f"{folder}.html")
    assert (forgetful["passed"], failed(forgetful)) == (False, ["reference text", "task case"])
    assert forgetful["unchecked"][0].startswith("held-out text")


def test_prepare_finds_an_unreadable_task_before_any_work(config):
    (config.parent / "bad.jsonl").write_text('{"query": "Which?", "choices": ["a", "b"], "gold": 2}\n')
    with pytest.raises(lakemill.UsageError, match=r"bad\.jsonl:1"):
        run(config, ["evaluate.tasks.0.path=bad.jsonl"])
    assert not (config.parent / ".lakemill" / "warehouse").exists()


def test_a_wrecked_model_is_warned_of_and_refused(config, capsys):
    result = run(config, ["train.lr=3"])
    print_closing_summary(result, config)
    assert re.search(r"(?s)warning +train.lr is 3,.*champion +none. Refused. Not better", capsys.readouterr().out)
    assert result.stages["curate"].outputs["dropped"] == {"contaminated": len(LEAKS)}
    assert [row["aliases"] for row in models(config, "list")] == [["challenger"]]


@pytest.fixture(scope="module")
def gentle(config):
    return run(config, GENTLE)


def test_a_gently_adapted_model_is_promoted_and_every_view_of_its_scores_agrees(config, gentle):
    verdict, scores = gentle.stages["promote"].outputs, gentle.stages["evaluate"].outputs
    assert (verdict["champion"], verdict["unchecked"], gentle.stages["prepare"].outputs["warnings"]) == (2, [], [])
    assert check(verdict, "reference text")["b"] == scores["reference"]
    metrics = mlflow_client(config).get_run(gentle.stages["register"].outputs["mlflow_run_id"]).data.metrics
    assert metrics["reference_bits_per_byte"] == scores["reference"]
    assert metrics["task/case/acc_norm"] == scores["tasks"]["case"]["acc_norm"]
    shutil.rmtree(config.parent / ".lakemill" / "pipelines" / lakemill.load_config(config).name / "cache")
    by_hand = models(config, "score", "champion")
    assert by_hand["tasks"] == scores["tasks"]
    assert [by_hand[key] for key in ("bits_per_byte", "reference")] == pytest.approx(
        [scores["bits_per_byte"], scores["reference"]]
    )
    assert failed(models(config, "compare", "base", "2")) == []
    assert not models(config, "compare", "champion", "1")["passed"]
    assert [row["aliases"] for row in models(config, "list")] == [["challenger"], ["champion"]]
    assert run(config, GENTLE).status == "up_to_date"


def test_the_comparison_page_shows_checks_charts_changes_and_generations_as_text(config, gentle):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(artifact(config, gentle, "comparison.html").as_uri())
        assert page.title().endswith("version 2 against the base model")
        assert page.locator("tr.passed").count() == len(gentle.stages["promote"].outputs["checks"]) == 4
        assert [page.locator(part).count() for part in ("svg", "circle", "circle.refused", ".base")] == [3, 6, 3, 2]
        assert page.locator(".samples th").all_inner_texts() == ["the base model", "version 2"]
        page.goto((config.parent / "forgetful.html").as_uri())
        assert re.match(rf"(?s)\d+\. {MARKUP}.*right.*wrong", page.locator(".item").first.inner_text())
        assert page.locator("tr.failed").count() == 2 and page.title() != "ran"


def test_a_task_that_is_added_later_is_scored_without_training_again(config, gentle):
    write_rows(
        config.parent / "cloze.jsonl", [{"context": "One of many ways to say the name of", "continuation": "the"}]
    )
    tasks = "evaluate.tasks=[{name: case, path: questions.jsonl}, {name: cloze, path: cloze.jsonl}]"
    result = run(config, [*GENTLE, tasks])
    assert result.stages["evaluate"].status == "ran" != result.stages["train"].status
    run_id = gentle.stages["register"].outputs["mlflow_run_id"]
    assert "task/cloze/acc" in mlflow_client(config).get_run(run_id).data.metrics


def test_erasure_reaches_the_page_the_cached_scores_and_the_pinned_reference_text(config, gentle):
    home, page = config.parent / ".lakemill", artifact(config, gentle, "comparison.html")
    shown = [
        text for text in shouted(0, 150) if re.fullmatch(r"[\w ,.]{40}", text[:40]) and text[:40] in page.read_text()
    ]
    secrets = [shown[0][:40], REFERENCE[0][:60], "Thanks!"]
    assert files_holding(home, secrets[1]) and list(home.rglob("scores/*/*.gz"))
    trained_on = next(row for row in json.loads(command("trace", "step", 1, "-c", config, "--json"))["documents"])
    (config.parent / "general" / "general.jsonl").write_text(json.dumps({"text": REFERENCE[1]}))
    for selector in (["--contains", secrets[0]], ["--contains", secrets[2]], ["--doc", trained_on["doc_id"]]):
        command("erase", *selector, "--yes", "-c", config)
    assert [files_holding(home, text) for text in secrets] == [[], [], []]
    assert "Checks" not in page.read_text() and not list(home.rglob("scores/*/*.gz"))

    command("models", "compare", "base", "2", "--html", config.parent / "page.html", "-c", config)
    assert "it may recite erased documents" in (config.parent / "page.html").read_text()
    assert len(list(home.rglob("scores/*/samples-*"))) == 1  # the base model's
    assert json.loads(command("verify", "-c", config, "--json"))["ok"]
