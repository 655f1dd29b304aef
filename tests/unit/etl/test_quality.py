"""The quality filter: what it learns, what it refuses, and that its verdicts stay."""

import json
import random
import re
from pathlib import Path

import pytest

import lakemill
from lakemill.errors import UsageError
from lakemill.pipeline.config_file import validate
from lakemill_etl.curation.quality import examples
from lakemill_etl.lineage.fates import trace_document
from lakemill_etl.report.page import write_latest
from support.curation import annotating, everything, kept, prose, reasons, spam, write_texts
from support.etl import Pipeline, stage, write_jsonl
from support.processes import lakemill as command
from support.processes import lakemill_json
from support.sparkless import sparkless

TAUGHT = {"good": "good.jsonl", "bad": "bad.jsonl"}
GOOD, BAD = {f"good{n}": prose(n) for n in range(60)}, {f"bad{n}": spam(n) for n in range(40)}


def taught(folder, **curate):
    pipeline = Pipeline(
        folder, curate={"quality": dict(TAUGHT), "dedup": "exact"} | curate, tokenizer={"vocab_size": 300}
    )
    write_texts(pipeline.folder / "good.jsonl", [prose(n) for n in range(200, 260)])
    write_texts(pipeline.folder / "bad.jsonl", [spam(n) for n in range(200, 260)])
    write_texts(pipeline.lake / "a.jsonl", GOOD | BAD)
    return pipeline


@pytest.fixture
def pipeline(tmp_path):
    with sparkless():
        yield taught(tmp_path)


def scores(pipeline):
    return {row["key"]: row["quality"] for row in pipeline.rows("curated") + pipeline.rows("dropped")}


def test_it_drops_what_is_like_the_bad_examples_and_gives_the_same_scores_anywhere(pipeline, tmp_path):
    outputs = pipeline.run("curate").outputs
    assert reasons(pipeline) == dict.fromkeys(BAD, "low_quality") and outputs["warnings"] == []
    assert [outputs["quality"][0][name] for name in ("good", "bad", "accuracy", "min_score")] == [60, 60, 1, 0.5]
    other = taught(tmp_path / "other")
    for name in TAUGHT.values():  # in another order, and other files
        rows = (other.folder / name).read_text().splitlines()[::-1]
        (other.folder / name).write_text("\n".join(rows))
    other.run("curate")
    assert scores(other) == scores(pipeline) and len(set(scores(other).values())) > 90
    assert [file.read_bytes()[:4] for file in pipeline.home.quality.children()] == [b"PAR1"]


def test_it_learns_a_script_without_spaces(pipeline):
    def texts(words, seeds):
        return ["".join(random.Random(seed).choices(words.split(), k=30)) for seed in seeds]

    # The same characters, so that only their order tells.
    good, bad = "河水 早上 田地 磨坊 孩子 桥下 小鱼 。", "水河 上早 地田 坊磨 子孩 下桥 鱼小 。"
    write_texts(pipeline.folder / "good.jsonl", texts(good, range(20)))
    write_texts(pipeline.folder / "bad.jsonl", texts(bad, range(20)))
    write_texts(pipeline.lake / "a.jsonl", texts(good, range(20, 30)) + texts(bad, range(20, 30)))
    pipeline.run("curate")
    assert set(reasons(pipeline)) == {f"a{n}" for n in range(10, 20)}


def test_examples_may_be_in_any_format_and_chosen_by_a_condition(pipeline):
    pipeline.run("curate")
    expected = scores(pipeline)
    rows = [{"body": prose(n), "label": 1} for n in range(200, 260)] + [
        {"body": spam(n), "label": 0} for n in range(200, 230)
    ]
    write_jsonl(pipeline.folder / "all.jsonl", [*rows, {"label": 1}])
    (pipeline.folder / "spam.txt").write_text("\r\n".join(spam(n) for n in range(230, 260)), encoding="utf-16")
    labelled = {"path": "all.jsonl", "text_field": "body"}
    pipeline.settings["curate"]["quality"] = {
        "good": labelled | {"where": "label = 1"},
        "bad": [labelled | {"where": "label = 0"}, {"path": "spam.txt", "format": "lines"}],
    }
    pipeline.run("curate")
    assert scores(pipeline) == expected
    assert "leaves out 1 row or file, such as all.jsonl:91" in stage("curate").pin(pipeline.home).warnings[0]


def test_of_too_many_examples_the_same_ones_are_taken_in_any_order(pipeline, monkeypatch):
    monkeypatch.setattr(examples, "MOST_CHARACTERS", 8000)
    pins = []
    for order in (1, -1):
        write_texts(pipeline.folder / "good.jsonl", [prose(n) for n in range(300)][::order])
        pins.append(stage("curate").pin(pipeline.home))
    assert pins[0] == pins[1] and 10 <= pipeline.run("curate").outputs["quality"][0]["good"] <= 40


@pytest.mark.parametrize("setting", [{}, {"keep_share": 0.5}])
def test_from_good_examples_alone_it_learns_against_the_lake_and_new_documents_move_no_verdict(pipeline, setting):
    pipeline.settings["curate"]["quality"] = {"good": "good.jsonl"} | setting
    pipeline.run("curate")
    before, dropped = scores(pipeline), set(reasons(pipeline))
    assert set(BAD) <= dropped and len(dropped) <= len(BAD) + (10 if setting else 6)

    write_texts(pipeline.lake / "b.jsonl", [spam(n) for n in range(300, 450)])
    pipeline.home.cache.delete()
    pipeline.ingest()
    warnings = pipeline.stage("curate", forced=True).outputs["warnings"]
    assert before.items() <= scores(pipeline).items() and set(reasons(pipeline)) & set(before) == dropped
    assert ("but 20% of the documents are kept" in str(warnings)) == bool(setting)

    pipeline.settings["curate"]["quality"]["edition"] = 2
    pipeline.run("curate")
    assert scores(pipeline)["good0"] != before["good0"] and (not setting or len(kept(pipeline)) == 125)


def test_keep_share_keeps_the_best_and_may_drop_most_of_a_source(pipeline):
    pipeline.settings["curate"]["quality"]["keep_share"] = 0.1
    pipeline.run("curate")
    assert set(kept(pipeline)) == set(sorted(scores(pipeline), key=scores(pipeline).get)[-10:])

    pipeline.settings["curate"]["quality"]["keep_share"] = 0.5
    write_texts(pipeline.lake / "copies.jsonl", GOOD | BAD)
    outputs = pipeline.run("curate").outputs
    assert (outputs["kept"], outputs["warnings"]) == (50, [])


def test_a_changed_threshold_reads_no_text_and_a_new_step_recomputes_no_other(pipeline, tmp_path):
    curate = pipeline.settings["curate"] = {"filters": "gopher", "gopher": {"min_words": 5}, "max_dropped_share": 1}
    curate["validation_fraction"] = 0.3

    def annotators_for(**changes):
        curate.update(changes)
        with annotating() as names:
            pipeline.run("curate")
        return names

    assert annotators_for() == {"Size", "Signature", "GopherFilter"}
    assert annotators_for(quality=TAUGHT) == {"TaughtScorer"}
    assert annotators_for(languages=["en"]) == {"Language"}
    assert annotators_for(boilerplate=True) == {"LineHashes"}
    counts = {len(kept(pipeline))}
    for change in (
        {"gopher": {"min_words": 50}},
        {"quality": TAUGHT | {"keep_share": 0.5}},
        {"gopher": {"min_words": 45}},
    ):
        assert annotators_for(**change, languages=["en", "de"]) == set()
        counts.add(len(kept(pipeline)))
    assert len(counts) == 4


def test_after_thresholds_went_up_and_down_the_tokens_equal_a_rebuilds(pipeline, tmp_path):
    pipeline.settings["curate"]["validation_fraction"] = 0.5
    tokenizer = pipeline.run("tokenize").outputs["tokenizer"]
    middle, high = sorted(scores(pipeline).values())[20::50]
    for threshold in (high, middle):
        pipeline.settings["curate"]["quality"]["min_score"] = threshold
        for name in ("curate", "tokenize"):
            pipeline.stage(name)
    rebuilt = taught(tmp_path / "rebuilt", **pipeline.settings["curate"])
    rebuilt.settings["tokenizer"] = {"from": tokenizer}
    rebuilt.run("tokenize")
    assert everything(rebuilt) == everything(pipeline) and len(kept(pipeline)) == 80


def test_each_source_may_have_its_own_filters_and_threshold(pipeline):
    own = {"usual": {}, "all": {"quality": False, "filters": "none"}, "lax": {"quality": {"min_score": 0}}}
    pipeline.settings["sources"] = [{"name": name, "path": name, "curate": each} for name, each in own.items()]
    for number, name in enumerate(own):
        texts = {"good": prose(number), "fine": prose(number + 9), "spam": spam(number), "signs": "#" * (9 + number)}
        write_texts(pipeline.folder / name / "a.jsonl", {f"{name} {kind}": text for kind, text in texts.items()})
    pipeline.run("curate")
    assert reasons(pipeline) == {
        "usual spam": "low_quality",
        "usual signs": "symbols_only",
        "lax signs": "symbols_only",
    }
    assert scores(pipeline)["all spam"] is None and scores(pipeline)["lax spam"] < 0.5

    identities = [stage("curate").identity(pipeline.context("curate"))]
    own["all"].pop("filters")
    identities.append(stage("curate").identity(pipeline.context("curate")))
    write_texts(pipeline.folder / "bad.jsonl", [spam(n) for n in range(200, 261)])
    identities.append(stage("curate").identity(pipeline.context("curate")))
    assert len(set(map(json.dumps, identities))) == 3 and str(pipeline.folder) not in str(identities)


def test_labels_that_mean_nothing_get_a_warning(pipeline):
    write_texts(pipeline.folder / "bad.jsonl", [prose(n) for n in range(201, 320, 2)])
    write_texts(pipeline.folder / "good.jsonl", [prose(n) for n in range(200, 320, 2)])
    pipeline.settings["curate"]["max_dropped_share"] = 1
    outputs = pipeline.run("curate").outputs
    assert outputs["quality"][0]["accuracy"] < 0.65 and "poor accuracy" in outputs["warnings"][0]


@pytest.mark.parametrize(
    ("quality", "message"),
    [
        ({"good": "few.jsonl", "bad": "bad.jsonl"}, r"quality.good has 3 different examples, and needs at least 10"),
        ({"good": "good.jsonl", "bad": "empty.jsonl"}, r"quality.bad names .*empty.jsonl.* at least 10"),
        ({"good": "good.jsonl", "bad": "good.jsonl"}, r"needs at least 10.* 60 are given as both"),
        ({"good": {"path": "good.jsonl", "text_field": "body"}}, r'needs at least 10.*no field "body"'),
        ({"good": {"path": "good.jsonl", "where": "label = 1"}}, r"no row that meets its `where`"),
        ({"good": "absent/"}, "no file or folder"),
        ({"bad": "bad.jsonl"}, "only bad examples; it needs at least 10 good"),
        ({"min_score": 0.3}, "curate.quality needs good"),
        (True, "curate.quality needs good"),
        (TAUGHT | {"min_score": 0.3, "keep_share": 0.3}, "choose one"),
        ({"model": "./absent"}, "no config.json"),
    ],
)
def test_what_cannot_teach_is_refused_before_any_work(pipeline, quality, message):
    write_texts(pipeline.folder / "few.jsonl", [prose(0), prose(1), prose(2)] * 5)
    (pipeline.folder / "empty.jsonl").touch()
    with pytest.raises(UsageError, match=message):
        validate(settings := pipeline.settings | {"curate": {"quality": quality}}, pipeline.folder / "lakemill.yaml")
        stage("curate").pin(Pipeline(pipeline.folder, **settings).home)


@pytest.mark.parametrize(("labels", "setting"), [(["junk", "fine", "superb"], {"label": "superb"}), (["grade"], {})])
def test_a_classifier_in_a_folder_scores_as_transformers_does(pipeline, labels, setting):
    import torch
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    tokenizer = AutoTokenizer.from_pretrained(Path(pipeline.run("fit_tokenizer").outputs["tokenizer"]).parent)
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 32}
    kind = "regression" if len(labels) == 1 else None
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=300, id2label=dict(enumerate(labels)), problem_type=kind, initializer_range=0.5, **shape
    )
    model = BertForSequenceClassification(config).eval()
    for each in (model, tokenizer):
        each.save_pretrained(pipeline.folder / "judge")
    pipeline.settings["curate"]["quality"] = {"model": "./judge", "min_score": 0}
    if setting:
        with pytest.raises(UsageError, match=r"junk, fine, superb. Set curate.quality.label"):
            pipeline.run("curate")
    pipeline.settings["curate"]["quality"] |= setting
    threads = torch.get_num_threads()
    pipeline.run("curate")
    torch.set_num_threads(threads)
    for key, text in list(GOOD.items())[:9]:
        [logits] = model(torch.tensor([tokenizer(text)["input_ids"][:32]])).logits.detach()
        expected = logits.softmax(0)[2] if setting else (logits[0] / 5).clamp(0, 1)
        assert scores(pipeline)[key] == pytest.approx(float(expected), abs=1e-5)


def test_the_report_and_trace_show_scores_and_erasure_and_repair_reach_the_filter(tmp_path):
    footer = "Copyright 2024 by <b>Example</b>, ada@example.org. All rights reserved."
    pipeline = taught(tmp_path, quality={"good": "good.jsonl"}, boilerplate=True, redact_pii=True)
    write_texts(pipeline.lake / "a.jsonl", {key: f"{text}\n{footer}" for key, text in (GOOD | BAD).items()})
    write_texts(pipeline.folder / "good.jsonl", [f"{prose(n)}\n{footer}" for n in range(200, 260)])
    config = pipeline.save()
    lakemill.run(config, until="tokenize")
    found, share = scores(pipeline), len(kept(pipeline))
    best, worst = trace_document(pipeline.home, max(found, key=found.get)), trace_document(pipeline.home, "bad0")
    assert (best.scores, best.removed_bytes) == ({"quality": max(found.values())}, len(footer) + 1)
    assert (worst.fate, worst.reason, worst.scores) == ("filtered", "low_quality", {"quality": found["bad0"]})

    html = write_latest(pipeline.home).read_bytes().decode()
    for nearest in (min(s for s in found.values() if s >= 0.5), max(s for s in found.values() if s < 0.5)):
        assert f"{nearest:.3f} · a.jsonl:" in html
    row = re.findall(r"([\d.]+)%", re.search(r"<td>documents</td>.*?</tr>", html)[0])
    assert row == [f"{sum(score >= n / 10 for score in found.values()):.1f}" for n in range(1, 10)]
    assert f"{share} times" in html and "&lt;b&gt;Example&lt;/b&gt;, [EMAIL]" in html and "ada@" not in html

    [file] = pipeline.home.quality.children()
    file.write_bytes(file.read_bytes()[:-30])
    assert "of a quality filter, is damaged" in command("verify", "-c", config, status=1).stdout
    command("repair", "--yes", "-c", config)
    lakemill.run(config, until="curate", force=["curate"])
    assert scores(pipeline) == found and best.doc_id.encode() in file.read_bytes()

    assert lakemill_json("erase", f"--doc={best.doc_id}", "--yes", "-c", config)["erased"]
    assert pipeline.home.quality.children() == pipeline.home.cache.children() == []
    lakemill.run(config, until="curate")
    assert best.doc_id.encode() not in file.read_bytes() and best.key not in scores(pipeline)
