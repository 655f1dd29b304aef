"""Task files and named tasks: reading them, and their scores against lm-evaluation-harness run directly."""

import csv
import json
import re
from unittest import mock

import datasets
import pyarrow as pa
import pytest
import torch
from deltalake import DeltaTable, write_deltalake
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from lakemill.config import Config
from lakemill.errors import LakemillError, UsageError
from lakemill.pipeline.suites import read_suites
from lakemill.storage.home import Home
from lakemill_serving.evaluation import harness, task_loading
from lakemill_serving.loading import LoadedModel
from support.gate import CONTEXT, adapted, general, write_rows
from support.serving import encode, tokenizer

SENTENCES = [words for words in map(str.split, general(0, 60)) if len(words) > 25][:30]
CHOICES = [
    {"query": " ".join(words[:9]), "choices": [words[9], words[20] + "d", words[25] + "s"], "gold": number % 3}
    for number, words in enumerate(SENTENCES)
]
GOOD = {"query": "Which one is it?", "choices": ["this", "that"], "gold": 1}


@pytest.fixture(scope="module")
def loaded():
    return LoadedModel(adapted(0), tokenizer(), "tiny")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)


def suites(**evaluate):
    return read_suites(Home(Config(name="p", sources=[{"name": "docs", "path": "lake"}], evaluate=evaluate)))


def suite(rows, **options):
    return suites(tasks=[{"name": "ours", "path": write_rows("ours.jsonl", rows), **options}]).tasks[0]


def directly(loaded, task, manager=None, **options):
    """Run the harness as its own documentation shows."""
    if isinstance(task, dict):
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "ours.jsonl"}}}
        task = {"task": "ours", "test_split": "test", "fewshot_split": "test", **data, **task}
    model, manager = HFLM(loaded.model, tokenizer=loaded.tokenizer), manager or TaskManager(include_defaults=False)
    with mock.patch("lm_eval.evaluator.add_env_info"):  # it starts pip, among others
        results = simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0, **options)
    return results, next(iter(results["samples"].values()))


@pytest.mark.parametrize("options", [{}, {"num_fewshot": 2, "limit": 12}])
def test_multiple_choice_scores_equal_the_harnesss_own_question_by_question(loaded, options):
    ours = harness.run_task(loaded, suite(CHOICES, suffix=":", **options))
    task = {"output_type": "multiple_choice", "doc_to_text": "{{query}}:", "doc_to_choice": "choices"}
    results, samples = directly(loaded, task | {"doc_to_target": "gold"}, **options)
    assert ours.values == [sample["acc"] for sample in samples] and 0 < ours.metrics["acc"] < 1
    assert ours.metrics == {name: results["results"]["ours"][f"{name},none"] for name in ("acc", "acc_norm")}
    likelihoods = torch.tensor([[nats for nats, _ in sample["filtered_resps"]] for sample in samples]).softmax(1)
    golds = [row["gold"] for row in CHOICES[: len(samples)]]
    assert ours.likelihoods == pytest.approx(likelihoods[range(len(golds)), golds].tolist(), rel=1e-3, abs=1e-9)


def greedy(loaded, prompt, tokens):
    ids = torch.tensor([encode(prompt)])
    return tokenizer().decode(loaded.model.generate(ids, max_new_tokens=tokens, do_sample=False)[0, ids.shape[1] :])


def test_a_cloze_question_is_right_if_greedy_decoding_writes_its_continuation(loaded):
    prompts = ["is in the", "name of the", "if a class is", "to be"]
    written = [greedy(loaded, prompt, 4) for prompt in prompts]
    assert all(text.startswith(" ") for text in written)
    rows = [{"context": prompt, "continuation": text} for prompt, text in zip(prompts, written, strict=True)]
    rows += [{"context": prompt, "continuation": "zebra"} for prompt in prompts]
    assert harness.run_task(loaded, suite(rows)).values == [1] * 4 + [0] * 4


def test_a_short_answer_is_right_apart_from_case_spaces_and_a_full_stop(loaded):
    written = {"a": " Paris.", "b": " rome ", "c": " 35", "d": " C", "e": " 7"}
    answers = {"a": "paris", "b": ["Roma", "Rome"], "c": "3.5", "d": "C++", "e": 7}
    rows = [{"question": question, "answer": answer} for question, answer in answers.items()]
    with mock.patch.object(HFLM, "generate_until", lambda _, asked, *a: [written[each.args[0]] for each in asked]):
        assert harness.run_task(loaded, suite(rows)).values == [1, 1, 0, 0, 1]
    said = harness.run_task(loaded, suite([{"question": "name of the", "answer": "x"}])).answers[0]
    assert said and greedy(loaded, "name of the", 16).startswith(said)


def test_a_choice_longer_than_the_models_context_is_scored(loaded):
    text = general(0, 1)[0][:120].strip()
    assert len(encode(text)) > 2 * CONTEXT
    rows = [{"query": "The", "choices": [text[::-1], text], "gold": 1}]
    assert harness.run_task(loaded, suite(rows)).values == [1]


def test_questions_stay_text_and_never_see_their_own_answer(loaded):
    rows = [{"context": f"{{{{ 7 * {n} }}}} {{% raw", "continuation": f"['{n}']"} for n in (1, 2, 3, 3)]
    with mock.patch.object(HFLM, "loglikelihood", return_value=[(-1.0, False)] * 4) as ask:
        harness.run_task(loaded, suite(rows, num_fewshot=1))
    for row, (prompt, continuation) in zip(rows, (each.args for each in ask.call_args.args[0]), strict=True):
        example, question = prompt.split("\n\n")
        assert (question, continuation) == (row["context"], f" {row['continuation']}")
        assert example in [f"{other['context']} {other['continuation']}" for other in rows if other != row]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (GOOD | {"gold": 2}, "from 0 to 1"),
        (GOOD | {"gold": -1}, "from 0 to 1"),
        (GOOD | {"gold": True}, "from 0 to 1"),
        (GOOD | {"gold": "that"}, "index of the right choice"),
        (GOOD | {"choices": ["one"]}, "two or more"),
        (GOOD | {"choices": "this, that"}, "two or more"),
        (GOOD | {"choices": ["this", " "]}, "each choice is empty"),
        (GOOD | {"query": None}, "query should be a text"),
        ({"query": "Which?", "choices": ["a", "b"]}, 'no field "gold"'),
        ({"question": "Which?", "answer": "that"}, 'no field "query"'),
        ([1, 2], "not an object"),
    ],
)
def test_a_malformed_row_is_named_with_its_file_and_line(tmp_path, row, message):
    with pytest.raises(UsageError, match=re.escape(f"{tmp_path}/ours.jsonl:3") + f".*{message}"):
        suite([GOOD, GOOD, row, GOOD])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (json.dumps(GOOD) + '\n\n{"query": broken\n' + json.dumps(GOOD), {}, "ours.jsonl:3"),
        ("\n", {}, "holds no questions"),
        (None, {}, "Cannot read"),
        ('{"prompt": "a", "target": "b"}', {}, "it has prompt, target, and needs query"),
        (json.dumps(GOOD), {"num_fewshot": 1}, "num_fewshot to 0"),
        (json.dumps(GOOD), {"metric": "f1"}, "Use acc or acc_norm"),
    ],
)
def test_a_task_file_that_cannot_be_used_is_refused(tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "ours.jsonl").write_text(content)
    with pytest.raises(UsageError, match=message):
        suites(tasks=[{"name": "ours", "path": "ours.jsonl", **options}])


def test_questions_are_the_same_however_they_were_saved(tmp_path):
    rows = [row | {"query": f"Café: {row['query']}"} for row in CHOICES]
    expected = suite(rows).content_id
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "windows.jsonl").write_bytes(lines.encode("utf-8-sig"))
    (tmp_path / "wide.jsonl").write_bytes(lines.encode("utf-16"))
    (tmp_path / "array.json").write_text(json.dumps(rows, indent=2))
    with open(tmp_path / "sheet.csv", "w", newline="", encoding="utf-8-sig") as file:
        cells = ([row["query"], json.dumps(row["choices"]), row["gold"]] for row in rows)
        csv.writer(file, delimiter=";").writerows([["Query", "Choices ", "Gold"], *cells])
    for name in ("windows.jsonl", "wide.jsonl", "array.json", "sheet.csv"):
        assert suites(tasks=[{"name": "ours", "path": name}]).tasks[0].content_id == expected, name


def test_what_cannot_be_read_or_kept_out_of_training_is_told(tmp_path):
    write_rows(tmp_path / "general.jsonl", [{"body": "Some text."}, {"body": ""}, {"body": "Some text."}])
    task = {"name": "ours", "path": write_rows("ours.jsonl", [GOOD, CHOICES[0]])}
    found = suites(reference=[{"path": "general.jsonl", "text_field": "body"}], tasks=[task])
    assert [each.text for each in found.reference] == ["Some text."]
    assert "1 of the 2 questions" in found.warnings[0] and "general.jsonl:2" in found.warnings[1]
    for entry, message in (("general.jsonl", r"found: body.*text_field"), ("nowhere", "no file or folder")):
        with pytest.raises(UsageError, match=message):
            suites(reference=[entry])


def test_reference_text_may_be_a_delta_table_beside_plain_files(tmp_path):
    write_deltalake(tmp_path / "general" / "table", pa.table({"text": ["Kept.", "Deleted."]}))
    DeltaTable(tmp_path / "general" / "table").delete("text = 'Deleted.'")
    (tmp_path / "general" / "note.md").write_text("A note.")
    assert suites(reference=["general"]).texts() == {"Kept.", "A note."}


def test_a_named_task_scores_as_in_the_harness_and_its_questions_are_kept_out_of_training(loaded, tmp_path):
    data = tmp_path / "allenai" / "ai2_arc"  # `datasets` takes a folder of the data set's name in place of the Hub's
    data.mkdir(parents=True)
    rows = [
        {"question": row["query"], "choices": {"text": row["choices"], "label": list("ABC")}, "answerKey": "ABC"[n % 3]}
        for n, row in enumerate(CHOICES)
    ]
    for split, part in (("train", rows[:5]), ("validation", rows[5:10]), ("test", rows[10:])):
        write_rows(data / f"{split}.jsonl", part)
    (data / "README.md").write_text("---\nconfigs:\n- config_name: ARC-Easy\n---\n")
    found = suites(tasks=[{"name": "arc_easy", "num_fewshot": 1, "limit": 15}])
    ours = harness.run_task(loaded, found.tasks[0])
    results, samples = directly(loaded, "arc_easy", task_loading._manager(), num_fewshot=1, limit=15)
    assert ours.values == [sample["acc"] for sample in samples]
    assert ours.metrics["acc_norm"] == results["results"]["arc_easy"]["acc_norm,none"]
    assert {row["question"] for row in rows[10:]} <= found.texts()
    with pytest.raises(UsageError, match="Lower its num_fewshot"):
        suites(tasks=[{"name": "arc_easy", "num_fewshot": 6}])


def test_a_named_task_that_is_misspelt_or_cannot_be_downloaded_says_so():
    with pytest.raises(UsageError, match="Did you mean arc_easy"):
        suites(tasks=["arc_esay"])
    with pytest.raises(LakemillError, match='"hellaswag" needs to download its data set, and could not'):
        suites(tasks=["hellaswag"])
