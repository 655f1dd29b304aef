"""A tiny form of examples/assistant, from files and a topic to the server. The tests share a home, and run in order."""

import json
import shutil
from collections import Counter
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

import lakemill
from lakemill.cli.main import app
from lakemill.cli.reports import print_closing_summary
from lakemill.storage.artifacts import Tokenized
from support import chat
from support.etl import write_jsonl
from support.forensics import files_holding
from support.kafka import Topic
from support.pipelines import mlflow_client, paragraphs, write_documents
from support.serving import serving
from support.sparkless import sparkless

EXAMPLE = Path(__file__).parents[3] / "examples" / "assistant"
SECRET = "Oyelaran-Voss"
STEPS, SECOND_PHASE = 120, 8


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assistant")
    write_documents(folder / "handbook" / "pages.jsonl", paragraphs()[:40])
    odd = [
        {"id": "long", "prompt": paragraphs()[55], "response": "So."},
        {"id": "secret", "prompt": SECRET, "response": "No."},
    ]
    write_jsonl(folder / "questions.jsonl", [*chat.chat_rows(150), *odd, {"messages": chat.turns("Unanswered?")}])
    (folder / "general.txt").write_text(paragraphs()[50])
    settings = yaml.safe_load((EXAMPLE / "lakemill.yaml").read_text())
    settings |= {"name": "small", "model": {"from": chat.save_instruct_model(folder / "base")}}
    settings["train"] |= {"steps": STEPS, "seq_len": 96, "global_batch": 8, "lr": 0.02}
    settings["train"]["phases"][1]["weights"]["live"] = 2
    settings["parallel"] = {"data": 2}
    with Topic() as topic:
        rows = [json.dumps({"conversations": row["messages"]}).encode() for row in chat.chat_rows(30, start=500)]
        topic.send([(n % 2, None, row) for n, row in enumerate([*rows, b'{"messages": [{"role": "cat"}]}'])])
        settings["sources"].append({"name": "live", "kind": "chat", "kafka": topic.settings})
        (folder / "lakemill.yaml").write_text(json.dumps(settings))
        yield folder / "lakemill.yaml"


def run(config, *overrides):
    with sparkless():
        return lakemill.run(lakemill.load_config(config, overrides))


def cli(config, *arguments):
    arguments = [*map(str, arguments), "-c", str(config), "--json"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


@pytest.fixture(scope="module")
def first(config):
    return run(config)


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), AutoTokenizer.from_pretrained(folder)


def answer_nats(model, tokenizer, messages):
    """The losses of each answer's tokens and of its end marker, with `transformers` alone."""
    ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
    nats, found = F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none"), []
    for number in (n for n, each in enumerate(messages) if each["role"] == "assistant"):
        start = len(tokenizer.apply_chat_template(messages[:number], add_generation_prompt=True)["input_ids"])
        stop = ids[0].tolist().index(chat.TURN_END, start) + 1
        found += nats[start - 1 : stop - 1].tolist()
    return found


def test_the_summary_accounts_for_every_conversation_and_the_gate_checks_each_source(config, first, capsys):
    outputs = {name: stage.outputs for name, stage in first.stages.items()}
    assert (outputs["ingest_lake"]["rejected"], outputs["ingest_stream"]["rejected"]) == (1, 1)
    assert [each["too_long"] for each in outputs["train"]["conversations"].values()] == [0, 1]
    print_closing_summary(first, config)
    assert 'of source "questions" are longer than train.seq_len, 96, and are left out' in " ".join(
        capsys.readouterr().out.split()
    )
    checks = {check["name"]: check for check in outputs["promote"]["checks"]}
    assert outputs["promote"]["promoted"] and checks["source live"]["against"] == "the base model"

    held = [row for row in cli(config, "data", "dump", "curated") if row["split"] == "validation"]
    held = [row["messages"] for row in held if row["source"] == "questions"]
    size = sum(len(each["content"].encode()) for messages in held for each in messages if each["role"] == "assistant")
    for folder, side in ((config.parent / "base", "a"), (outputs["train"]["export"], "b")):
        model, tokenizer = loaded(folder)
        bits = sum(sum(answer_nats(model, tokenizer, messages)) for messages in held) / np.log(2)
        assert checks["source questions"][side] == pytest.approx(bits / size, rel=1e-3)


def test_the_export_tokenizes_chats_and_stops_as_its_base_does(config, first):
    export, base = first.stages["train"].outputs["export"], config.parent / "base"
    ours, theirs = (AutoTokenizer.from_pretrained(each) for each in (export, base))
    text, messages = "a<|turn_end|><pad> b", chat.conversation(2)
    assert (ours(text), ours.special_tokens_map) == (theirs(text), theirs.special_tokens_map)
    assert ours.apply_chat_template(messages) == theirs.apply_chat_template(messages)
    assert GenerationConfig.from_pretrained(export).to_dict() == GenerationConfig.from_pretrained(base).to_dict()


def test_the_champion_answers_unseen_questions_through_the_server_and_mlflow(config, first):
    *asked, right = chat.conversation(9001)
    assert chat.greedy_answer(*loaded(config.parent / "base"), asked, 20) != right["content"]
    expected = chat.greedy_answer(*loaded(first.stages["train"].outputs["export"]), asked, 20)
    assert expected.startswith("The ") and expected.endswith(".") and len(expected.split()) == 4
    with serving("champion", lakemill.load_config(config)) as client:
        client.wait_for("champion", "small:1")
        [choice] = client.openai.chat.completions.create(model="champion", messages=asked, temperature=0).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    model = mlflow.pyfunc.load_model(mlflow_client(config).get_model_version("small", "1").source)
    assert (
        model.predict({"messages": asked}, {"temperature": 0})
        == model.predict([asked], {"temperature": 0})
        == [expected]
    )
    assert model.predict(["The mill"], {"seed": 1}) == [cli(config, "generate", "The mill", "--seed=1")["text"]]


def test_mlflow_has_each_sources_loss_in_its_phases(config, first):
    client, run_id = mlflow_client(config), first.stages["register"].outputs["mlflow_run_id"]
    losses = {
        name: {point.step: point.value for point in client.get_metric_history(run_id, name)}
        for name in ("loss", "loss/handbook", "loss/questions", "loss/live")
    }
    assert sorted(losses["loss/questions"]) == list(range(SECOND_PHASE, STEPS + 1))
    assert min(losses["loss/live"]) >= SECOND_PHASE and losses["loss/questions"][STEPS] < 1
    assert all(losses["loss/handbook"][n] == pytest.approx(losses["loss"][n]) for n in range(1, SECOND_PHASE))


def test_lineage_knows_each_steps_conversations_and_their_loss(config, first):
    still = ["train.steps=2", "train.lr=1e-30", "train.phases=[{share: 1, weights: {questions: 1}}]"]
    version = run(config, *still).stages["register"].outputs["version"]
    step, rows = cli(config, "trace", "step", 1, "--model", version), cli(config, "data", "dump", "curated")
    messages, (model, tokenizer) = {row["doc_id"]: row.get("messages") for row in rows}, loaded(config.parent / "base")
    nats = [
        each for document in step["documents"] for each in answer_nats(model, tokenizer, messages[document["doc_id"]])
    ]
    assert len(step["documents"]) > 8 and step["loss"] == pytest.approx(np.mean(nats), abs=1e-5)

    read, steps = Counter(), []
    for number in range(1, STEPS + 1):
        for document in cli(config, "trace", "step", number, "--model=1")["documents"]:
            read[document["source"]] += document["tokens"]
            steps += [number] * (document["key"] == "secret")
    traced = cli(config, "trace", "model", 1)
    assert all(traced["sources"][name]["consumed_tokens"] == read[name] for name in ("questions", "live"))
    assert traced["tokens"] == sum(each["consumed_tokens"] for each in traced["sources"].values())
    assert steps and cli(config, "trace", "doc", "secret")["models"][0]["steps"] == steps
    assert cli(config, "trace", "doc", "long")["models"] == []


def test_a_lost_mask_is_found_and_made_again(config, first):
    shard = next(each for each in Tokenized(**first.stages["tokenize"].outputs).shards if each.mask_id)
    mask = Path(f"{shard.prefix}.mask")
    whole = mask.read_bytes()
    mask.unlink()
    assert str(mask) in cli(config, "verify")["problems"][0]["what"]
    cli(config, "repair", "--yes")
    assert mask.read_bytes() == whole and cli(config, "verify")["ok"]


def test_a_continued_run_replays_conversations_and_an_erased_one_is_gone(config, first):
    write_jsonl(config.parent / "handbook" / "more.jsonl", [{"text": text} for text in paragraphs()[60:80]])
    with open(config.parent / "questions.jsonl", "a") as file:
        file.writelines(json.dumps(row) + "\n" for row in chat.chat_rows(40, start=200))
    second = run(config, "retrain={mode: continue, replay: 0.5}", "train.steps=10", "train.lr=1e-3")
    plan = json.loads(
        next(Path(second.stages["train"].outputs["export"]).parents[1].glob("data_plan.json")).read_text()
    )
    assert {"questions", "questions (replay)", "live (replay)"} < {stream["name"] for stream in plan["streams"]}
    assert GenerationConfig.from_pretrained(second.stages["train"].outputs["export"]).eos_token_id == [1, 2]

    home = config.parent / ".lakemill"
    assert any(file.endswith(".bin") for file in files_holding(home, SECRET))
    assert 1 in cli(config, "erase", "--contains", SECRET, "--yes")["affected_models"]
    assert files_holding(home, SECRET) == []
    cli(config, "gc", "--set=keep.versions=1")
    assert cli(config, "verify")["ok"]


def test_a_new_model_learns_to_chat_with_a_fitted_tokenizer(config, tmp_path):
    shutil.copy(EXAMPLE / "questions.jsonl", tmp_path)
    settings = {
        "name": "fresh",
        "sources": [{"name": "questions", "path": "questions.jsonl", "kind": "chat"}],
        "tokenizer": {"vocab_size": 500},
        "model": {"layers": 1, "hidden": 64, "heads": 2},
        "train": {"steps": 150, "seq_len": 96, "global_batch": 8, "micro_batch": 8, "lr": 0.01},
    }
    (tmp_path / "lakemill.yaml").write_text(json.dumps(settings))
    assert run(tmp_path / "lakemill.yaml").stages["promote"].outputs["promoted"]
    answer = cli(tmp_path / "lakemill.yaml", "generate", "When does the yard open?", "--chat", "--temperature=0")[
        "text"
    ]
    assert answer in {json.loads(line)["response"] for line in (tmp_path / "questions.jsonl").open()}
    assert cli(tmp_path / "lakemill.yaml", "plan")["ranks"][0]["rank"] == 0
