"""Which licences went into a model, and erasing by them. The tests share a home and run in order."""

import json
from collections import Counter
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from typer.testing import CliRunner

from lakemill.cli.main import app
from lakemill.errors import UsageError
from support.etl import TINY_MODEL, write_jsonl
from support.forensics import files_holding
from support.pipelines import paragraphs, statuses, write_pipeline
from support.sparkless import sparkless

ODD, AUTHOR = "<b>[/odd]</b>", "Oyelaran-Voss"
ROWS = [
    {"id": f"d{n}", "text": text[: 40 + n], "license": ("mit", "gpl", ODD, "cc-by")[n % 3 if n < 60 else 3]}
    | {"author": AUTHOR if n == 3 else f"author {n}"}
    for n, text in enumerate(paragraphs()[:80])
]
LICENCES = {row["id"]: row["license"] for row in ROWS}
STEPS = 14  # under one pass, so that some tokens stay unread


def cli(config, *arguments, as_json=True):
    with sparkless():
        command = [*map(str, arguments), "-c", str(config)] + ["--json"] * as_json
        result = CliRunner().invoke(app, command, catch_exceptions=False)
    return json.loads(result.stdout) if as_json else result.stdout


def by_licence(config, version, amount):
    uses = cli(config, "trace", "model", version)["metadata"]["license"]
    return {use["missing"] or use["value"]: use[amount] for use in uses if use[amount]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Version 1 reads three licences before any metadata is kept. Version 2 continues, with cc-by in place of gpl."""
    folder = tmp_path_factory.mktemp("licences")
    settings = TINY_MODEL | {"train": TINY_MODEL["train"] | {"steps": STEPS}, "retrain": {"mode": "continue"}}
    config = write_pipeline(folder, **settings)
    write_jsonl(folder / "lake" / "first.jsonl", ROWS[:60])
    results = [cli(config, "run")]
    source = {"name": "docs", "path": "lake", "id_field": "id", "metadata": ["license", "author"]}
    write_pipeline(folder, **settings, sources=[source])
    write_jsonl(folder / "lake" / "first.jsonl", ROWS[:60])
    results.append(cli(config, "run"))
    first = {row["key"]: row for row in cli(config, "data", "dump", "curated")}
    write_jsonl(folder / "lake" / "first.jsonl", [row for row in ROWS if row["license"] != "gpl"])
    results.append(cli(config, "run"))
    return config, results, first


@pytest.fixture(scope="module")
def config(runs):
    return runs[0]


def test_keeping_metadata_curates_again_and_trains_nothing(runs):
    result = runs[1][1]
    assert [name for name, status in statuses(result).items() if status == "ran"] == [
        "prepare",
        "ingest_lake",
        "curate",
    ]
    assert cli(runs[0], "trace", "doc", "d3")["metadata"] == {"license": "mit", "author": AUTHOR}


def test_a_models_tokens_are_broken_down_as_its_tokenizer_and_its_steps_say(runs):
    config, results, curated = runs
    tokenizer, tokens = Tokenizer.from_file(results[0]["stages"]["tokenize"]["outputs"]["tokenizer"]), Counter()
    for row in curated.values():
        if row["split"] == "train":
            tokens[LICENCES[row["key"]]] += len(tokenizer.encode(row["text"]).ids) + 1
    assert by_licence(config, 1, "tokens") == tokens
    read = Counter()
    for step in range(1, STEPS + 1):
        for document in cli(config, "trace", "step", step, "--model=1")["documents"]:
            read[LICENCES[document["key"]]] += sum(
                span["tokens"] - (span["position"] == 0) for span in document["spans"]
            )
    assert by_licence(config, 1, "consumed_tokens") == read != tokens
    assert read.total() == cli(config, "trace", "model", 1)["tokens"]


def test_a_licence_that_only_an_ancestor_read_is_shown_and_outlives_gc(config):
    inherited = by_licence(config, 1, "consumed_tokens")
    for _ in ("before", "after"):
        assert by_licence(config, 2, "tokens").keys() == {"mit", ODD, "cc-by"}
        assert by_licence(config, 2, "inherited_tokens") == inherited
        assert by_licence(config, 2, "inherited_from") == {"mit": [1], "gpl": [1], ODD: [1]}
        cli(config, "gc", "--set=keep={versions: 1, runs: 1}")


def test_fields_with_many_values_are_broken_down_on_request(config):
    shown = cli(config, "trace", "model", 2, as_json=False)
    assert ODD in shown and "Not broken down: author" in shown
    assert AUTHOR in [use["value"] for use in cli(config, "trace", "model", 2, "--by=author")["metadata"]["author"]]
    with pytest.raises(UsageError, match="the sources keep: license, author"):
        cli(config, "trace", "model", "--by=licence")


def test_the_report_has_each_licences_tokens_as_text(config):
    page = Path(cli(config, "data", "report")["report"]).read_text()
    row = page.partition("&lt;b&gt;[/odd]&lt;/b&gt;")[2].partition("</tr>")[0]
    assert f">{by_licence(config, 2, 'tokens')[ODD]:,}<" in row and ODD not in page


def test_a_condition_to_erase_by_must_name_kept_columns_and_comparable_values(config):
    with pytest.raises(UsageError, match=r'"licence" \(found: doc_id, key, origin, source, license, author\)'):
        cli(config, "erase", "--where=licence IS NULL", "--yes")
    with pytest.raises(UsageError, match="cannot work out license > 3"):
        cli(config, "erase", "--where=license > 3", "--yes")


def test_erasing_by_a_condition_removes_the_rows_with_their_metadata(config):
    home, before = config.parent / ".lakemill", by_licence(config, 1, "tokens")
    assert cli(config, "erase", "--where=license IS NULL")["documents"] == 0  # not those of the first reading
    assert cli(config, "erase", "--where=license = 'gpl'")["documents"] == 20  # gone from the lake, but in shards
    assert files_holding(home, AUTHOR)
    log = next(home.glob("pipelines/*/runs/*")) / "task.log"
    log.write_text(f"ValueError: invalid literal for int() with base 10: '{AUTHOR}'")  # as from a filter
    result = cli(config, "erase", f"--where=author = '{AUTHOR}' AND source = 'docs'", "--yes")
    assert {row["key"] for row in result["rows"]} == {"d3"}
    assert files_holding(home, AUTHOR) == []
    after = by_licence(config, 1, "tokens")
    assert after == before | {"mit": before["mit"] - after["erased"], "erased": after["erased"]}
