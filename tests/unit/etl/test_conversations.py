"""Conversations from files into `curated`: their shapes, their rejects, and what curation makes of them."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from lakemill.chat.transcript import ROLES, Message, as_transcript, messages_in
from lakemill.cli.main import app
from lakemill.errors import UsageError
from lakemill_etl.curation.dedup.similarity import near_duplicates_of
from lakemill_etl.report.page import render
from support.chat import chat_rows, turns
from support.curation import prose, reasons
from support.etl import Pipeline, write_jsonl
from support.sparkless import sparkless

ASKED, ABOUT, ANSWER = "Translate this.", "Ça va?\n\n«Oui»", 'How are you? "Yes"'
EXPECTED = turns(f"{ASKED}\n\n{ABOUT}", ANSWER, system="Be brief.")
_SHAREGPT = [{"from": "system", "value": "Be brief."}, {"from": "Human", "value": EXPECTED[1]["content"]}]
SHAPES = {
    "messages": {"messages": EXPECTED},
    "parts": {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in EXPECTED]},
    "sharegpt": {"conversations": [*_SHAREGPT, {"from": "gpt", "value": ANSWER}]},
    "alpaca": {"system": "Be brief.", "instruction": ASKED, "input": ABOUT, "output": ANSWER},
    "dolly": {"system": "Be brief.", "instruction": ASKED, "context": ABOUT, "response": ANSWER},
    "prompt": {"System": "Be brief.", "Prompt": EXPECTED[1]["content"], "Response": ANSWER},
    "completion": {"prompt": EXPECTED[:2], "completion": EXPECTED[2:]},
}


@pytest.fixture
def pipeline(tmp_path):
    with sparkless():
        yield Pipeline(tmp_path, sources=[{"name": "help", "path": "lake", "kind": "chat"}])


def write(pipeline, conversations):
    write_jsonl(pipeline.lake / "a.jsonl", [{"id": key, "messages": each} for key, each in conversations.items()])


@given(st.lists(st.tuples(st.sampled_from(ROLES), st.lists(st.sampled_from(["\x1e", "user\n", "a"])).map("".join))))
def test_no_content_can_forge_a_turn(messages):
    assert messages_in(as_transcript(map(Message._make, messages))) == messages


def test_every_shape_in_every_format_gives_the_same_conversation(pipeline):
    write_jsonl(pipeline.lake / "all.jsonl", SHAPES.values())
    for name, row in SHAPES.items():
        (pipeline.lake / f"{name}.json").write_text(json.dumps([row], indent=2), "utf-16")
        pq.write_table(pa.Table.from_pylist([row]), pipeline.lake / f"{name}.parquet")
    for name in ("messages", "sharegpt", "alpaca", "prompt"):
        with open(pipeline.lake / f"{name}.csv", "w", encoding="utf-8-sig", newline="") as file:
            cells = [value if isinstance(value, str) else json.dumps(value) for value in SHAPES[name].values()]
            csv.writer(file, delimiter=";").writerows([SHAPES[name], cells])
    assert pipeline.ingest().outputs["accepted"] == 3 * len(SHAPES) + 4
    assert all(row["messages"] == EXPECTED for row in pipeline.rows("raw"))
    assert len(set(pipeline.column("raw", "doc_id"))) == 1


def test_other_field_names_a_history_metadata_and_where(pipeline):
    rows = [{"q": "Why?", "a": 42, "lang": "en"}, {"q": "Warum?", "a": "Darum.", "lang": "de"}]
    write_jsonl(pipeline.lake / "a.jsonl", rows)
    pipeline.source.update(text_field=["q", "a"], metadata=["lang"], where="lang = 'en'")
    assert pipeline.ingest().outputs["not_matching"] == 1
    assert [(row["messages"], row["metadata"]) for row in pipeline.rows("raw")] == [
        (turns("Why?", "42"), {"lang": "en"})
    ]

    write_jsonl(pipeline.lake / "a.jsonl", [{"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]}])
    pipeline.settings["sources"] = [{"name": "help", "path": "lake", "kind": "chat"}]
    pipeline.ingest()
    assert pipeline.column("raw", "messages") == [turns("a", "b", "c", "d")]


def test_each_bad_row_is_rejected_with_its_reason_and_without_its_text(pipeline):
    secret = "a private matter, told at length"
    bad = [
        ("unknown_role", {"messages": [{"role": "narrator", "content": secret}, *turns("a", "b")]}),
        ("unknown_role", {"conversations": [{"from": secret, "value": "x"}]}),
        ("no_answer", {"messages": turns(secret)}),
        ("no_answer", {"messages": turns(secret, " ")}),
        ("no_answer", {"messages": []}),
        ("no_answer", {"prompt": secret, "response": None}),
        ("no_answer", {"instruction": secret}),
        ("empty_text", {"messages": turns("", secret)}),
        ("malformed", {"messages": secret}),
        ("malformed", {"messages": [secret]}),
        ("not_a_string", {"prompt": secret, "response": {"a": 1}}),
        ("unsupported", {"messages": [*turns(secret), {"role": "assistant", "tool_calls": [{"id": "1"}]}]}),
        ("unsupported", {"messages": turns([{"type": "image_url"}], secret)}),
        ("missing_field", {"text": secret}),
    ]
    write_jsonl(pipeline.lake / "a.jsonl", [row for _, row in bad] + chat_rows(60))
    (pipeline.lake / "notes.txt").write_text(secret)
    assert pipeline.ingest().outputs["accepted"] == 60
    assert pipeline.column("rejects", "reason") == [reason for reason, _ in bad] + ["not_a_conversation"]
    details = pipeline.column("rejects", "detail")
    assert "the role 'narrator'" in details[0] and secret not in str(details)


def test_the_wrong_kind_of_source_is_told_which_to_use(pipeline):
    file = write_jsonl(pipeline.lake / "a.jsonl", chat_rows(3))
    pipeline.source["kind"] = "text"
    with pytest.raises(UsageError, match=r"set sources\[0\]\.kind to chat"):
        pipeline.ingest()
    shown = CliRunner().invoke(app, ["data", "preview", str(file), "--kind", "chat", "--json"]).stdout
    assert [row["messages"] for row in json.loads(shown)] == [row["messages"] for row in chat_rows(3)]
    pipeline.source.update(kind="chat", curate={"boilerplate": True})
    with pytest.raises(UsageError, match="would cut its turns"):
        pipeline.ingest()


def test_a_shared_system_prompt_or_passage_makes_no_duplicates_and_real_ones_go(pipeline):
    long = " ".join(map(prose, range(6)))
    distinct = {f"system{n}": turns(f"Question {n}?", f"Answer {n}.", system=long) for n in range(20)}
    distinct |= {f"passage{n}": turns(f"{long} Question {n}?", f"It is {n}.") for n in range(20)}
    distinct |= {f"context{n}": turns("Is it spam?", "No.", system=prose(n)) for n in range(20)}
    distinct["first"] = turns("Explain it.", long, system=prose(9))
    copies = {"near": turns("EXPLAIN it!", f"{long} Thanks.", system=prose(9)), "same": distinct["system3"]}
    write(pipeline, distinct | copies)
    # These would cut or drop most conversations, and so are for the text sources only.
    pipeline.settings["curate"] = {"boilerplate": True, "filters": "fineweb"}
    pipeline.run("curate")
    assert reasons(pipeline) == {"near": "near_duplicate", "same": "exact_duplicate"}
    assert {row["key"]: row["messages"] for row in pipeline.rows("curated")} == distinct

    texts = {row["key"]: row["text"] for row in pipeline.rows("raw")}
    near = near_duplicates_of([texts["system1"], texts["first"]], list(texts.values()))
    assert [key for key, is_near in zip(texts, near, strict=True) if is_near] == ["system1", "first", "near"]
    assert "user: Question 3?\nassistant: Answer 3." in render(pipeline.home, pipeline.outcomes)


def test_every_turn_is_decontaminated_and_redacted(pipeline):
    question, answer = "Which is the longest river that flows north?", "It is the Nile, by a wide margin."
    write_jsonl(pipeline.folder / "exam.jsonl", [{"item": prose(1)}, {"item": f"{question} {answer}"}])
    private = turns("I am ada@example.org", "Call +44 20 7946 0958", system="Host 10.1.2.3")
    leaks = {
        "system": turns("a", "b", system=prose(1)),
        "answer": turns("a", prose(1)),
        "both": turns(question, answer),
    }
    write(pipeline, leaks | {"private": private, "plain": turns("Hello", "Good day")})
    pipeline.settings["curate"] = {"decontaminate": ["exam.jsonl"], "redact_pii": True}
    pipeline.run("curate")
    assert reasons(pipeline) == dict.fromkeys(leaks, "contaminated")
    assert pipeline.rows("curated")[0]["messages"] == turns("I am [EMAIL]", "Call [PHONE]", system="Host [IP]")
    assert sorted(pipeline.column("curated", "split")) == ["train", "validation"]
