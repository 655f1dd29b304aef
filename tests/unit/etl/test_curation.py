"""Deduplication, the held-out split, and the tables that hold the result."""

import json
import random
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyiceberg.catalog.sql import SqlCatalog
from typer.testing import CliRunner

import lakemill
from lakemill.cli import data
from lakemill.errors import UsageError
from lakemill.storage.artifacts import Curated, Tokenized
from lakemill_etl.curation import job, rules
from lakemill_etl.curation.dedup import components
from lakemill_etl.curation.split.assignment import RESERVED, TRAIN, SplitBalance, fill_empty_splits
from lakemill_etl.maintenance.expiry import expire
from lakemill_etl.report.page import write_latest
from lakemill_etl.stages import tokenize
from lakemill_etl.tables.store import Tables
from support.curation import everything
from support.etl import Pipeline, documents, stage, without_spark, write_jsonl

QUICK = {"filters": "none", "dedup": "exact"}


@pytest.fixture
def pipeline(tmp_path):
    return Pipeline(tmp_path)


def page(seed, words=200):
    draw = random.Random(seed)
    return " ".join(f"w{draw.randrange(10_000)}" for _ in range(words))


def drifting(count):
    """Pages of which each is nearly the one before, and the last has nothing of the first."""
    words = page("drift", 200 + 2 * count).split()
    return [{"id": f"drift{n}", "text": " ".join(words[2 * n : 2 * n + 200])} for n in range(count)]


def curated_files(pipeline):
    tables = Tables(pipeline.home)
    return {part.uri for part in tables.parts(tables.load("curated"))}


def held_out(pipeline):
    return {row["key"] for row in pipeline.rows("curated") if row["split"] == "validation"}


def test_the_copy_seen_first_stays_and_adding_only_copies_keeps_the_content_id(pipeline):
    write_jsonl(pipeline.lake / "m.jsonl", documents(30) + documents(2))
    first = pipeline.run("curate")
    assert [first.outputs[name] for name in ("input", "kept", "dropped")] == [32, 30, {"exact_duplicate": 2}]
    write_jsonl(pipeline.folder / "more" / "a.jsonl", documents(5))
    pipeline.settings["sources"].insert(0, {"name": "added", "path": "more"})
    second = pipeline.run("curate")
    assert (second.content_id, second.details["held_out_id"]) == (first.content_id, first.details["held_out_id"])
    assert set(pipeline.column("curated", "origin")) == {f"m.jsonl:{line}" for line in range(1, 31)}
    assert len(dropped := pipeline.rows("dropped")) == 7
    assert {row["duplicate_of"] for row in dropped} <= set(pipeline.column("curated", "doc_id"))

    del pipeline.settings["sources"][1]
    write_jsonl(pipeline.folder / "more" / "b.jsonl", documents(1, 99))
    assert pipeline.run("curate").outputs["kept"] == 6


def test_the_split_follows_doc_id_and_a_trained_document_is_never_held_out(pipeline):
    pipeline.settings["curate"] = QUICK | {"validation_fraction": 0.1}
    old = write_jsonl(pipeline.lake / "a.jsonl", documents(300))
    result = pipeline.run("curate").read(Curated)
    first, rows = held_out(pipeline), pipeline.rows("curated")
    assert first == {row["key"] for row in rows if int(row["doc_id"][8:16], 16) < 0.1 * 2**32}
    assert {key for file in result.held_out_files for key in pq.read_table(file)["key"].to_pylist()} == first

    pipeline.settings["curate"] = QUICK | {"validation_fraction": 0.9}
    write_jsonl(old, documents(100, 300))  # the first documents leave for a while
    pipeline.run("curate")
    write_jsonl(pipeline.lake / "back.jsonl", documents(300))
    pipeline.run("curate")
    new = {row["id"] for row in documents(100, 300)}
    assert held_out(pipeline) - new == first and len(held_out(pipeline) & new) > 75


def test_each_small_source_holds_out_a_document_and_keeps_it_held_out(pipeline):
    pipeline.settings["curate"] = QUICK | {"validation_fraction": 0.0}
    pipeline.settings["sources"] = [{"name": name, "path": name} for name in ("a", "b", "lone")]
    for name, rows in {"a": documents(5), "b": documents(2, 5), "lone": documents(1, 7)}.items():
        write_jsonl(pipeline.folder / name / "x.jsonl", rows)
    pipeline.run("curate")
    first = held_out(pipeline)
    assert sorted(row["source"] for row in pipeline.rows("curated") if row["key"] in first) == ["a", "b"]
    write_jsonl(pipeline.folder / "a" / "y.jsonl", documents(50, 8))
    pipeline.run("curate")
    assert held_out(pipeline) == first


def test_a_split_that_cannot_be_made_is_refused():
    with pytest.raises(UsageError, match="only one document"):
        fill_empty_splits({"a": SplitBalance(train=1, never_trained=["1"])})
    with pytest.raises(UsageError, match="Add a new document"):
        fill_empty_splits({"a": SplitBalance(train=9)})
    assert fill_empty_splits({"a": SplitBalance(1, 0, ["2"]), "b": SplitBalance(1, 0, ["1"])}) == {"1": RESERVED}
    assert fill_empty_splits({"a": SplitBalance(0, 2, [], ["1", "2"])}) == {"1": TRAIN}
    assert fill_empty_splits({"a": SplitBalance(0, 1, [], ["1"]), "b": SplitBalance(1, 0)}) == {}


def test_the_result_depends_neither_on_the_partitions_nor_on_where_the_files_are(tmp_path, monkeypatch):
    def build(folder):
        pipeline = Pipeline(tmp_path / folder, tokenizer={"vocab_size": 300})
        write_jsonl(pipeline.lake / "a.jsonl", documents(200) + drifting(120) + documents(20) + [{"text": "!!!"}])
        pipeline.run("tokenize")
        return everything(pipeline)

    whole = build("one")
    near = [row for row in whole[2] if row["reason"] == "near_duplicate"]
    first = next(row["doc_id"] for row in whole[1] if row["key"] == "drift0")
    assert len(near) == 119 and {row["duplicate_of"] for row in near} == {first}
    monkeypatch.setattr(job, "RANGE_BYTES", 40_000)
    monkeypatch.setattr(job, "BUCKET_ROWS", 100)
    monkeypatch.setattr(components, "BUCKET_EDGES", 100)
    assert build("several") == whole
    assert len(list((tmp_path / "several").rglob("docs-train.parquet"))) == 8


def test_an_incremental_run_equals_a_rebuild_and_examines_only_what_is_new(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "RANGE_BYTES", 80_000)
    monkeypatch.setattr(tokenize, "SHARD_BYTES", 10_000)
    (tmp_path / "mine.py").write_text(
        f"def keep(texts):\n    with open({str(tmp_path / 'seen')!r}, 'a') as file:\n"
        "        file.write('.' * len(texts))\n    return [not text.as_py().startswith('SPAM') for text in texts]"
    )
    settings = {"curate": {"custom_filters": ["../mine.py:keep"], "validation_fraction": 0.1}}
    grown, chain = Pipeline(tmp_path / "grown", tokenizer={"vocab_size": 300}, **settings), drifting(30)
    old = [{"text": page(n)} for n in range(120)] + [chain[0], chain[-1], {"text": "SPAM and eggs"}]
    new = [{"text": page("new")}, {"text": page(0) + " more"}, *chain]  # the chain joins two documents that were kept
    write_jsonl(grown.lake / "a.jsonl", old)
    before = grown.run("tokenize").read(Tokenized)
    files = curated_files(grown)
    write_jsonl(grown.lake / "b.jsonl", new)
    for name in ("ingest_lake", "curate", "tokenize"):
        grown.stage(name)
    assert len((tmp_path / "seen").read_text()) == len(old) + len(new)
    assert grown.outcomes["curate"].outputs["dropped"] == {"custom_keep": 1, "exact_duplicate": 2, "near_duplicate": 30}
    assert len(files - curated_files(grown)) == 1 < len(files)
    shards = grown.outcomes["tokenize"].read(Tokenized).shards
    assert 1 <= len(set(shards) - set(before.shards)) <= 2 and len(shards) > 10

    rebuilt = Pipeline(tmp_path / "rebuilt", tokenizer={"from": before.tokenizer}, **settings)
    write_jsonl(rebuilt.lake / "a.jsonl", old)
    write_jsonl(rebuilt.lake / "b.jsonl", new)
    rebuilt.run("tokenize")
    assert everything(grown) == everything(rebuilt)

    # Whatever has been damaged, overwritten or removed is made again.
    cached = sorted((grown.folder / ".lakemill").rglob("cache/examined/*.parquet"))
    cached[0].unlink()
    cached[1].write_bytes(cached[1].read_bytes()[:-20])
    Path(min(curated_files(grown))).unlink()
    Path(f"{shards[0].prefix}.idx").unlink()
    (tokens := Path(f"{shards[1].prefix}.bin")).write_bytes(bytes(tokens.stat().st_size))
    for name in ("curate", "tokenize"):
        grown.stage(name)
    assert everything(grown) == everything(rebuilt)


def test_a_page_repeated_100_000_times_leaves_one(pipeline):
    text = page(0, 60)
    write_jsonl(pipeline.lake / "a.jsonl", [{"text": f"{text} {n}"} for n in range(100_000)] + documents(200))
    result = pipeline.run("curate")
    assert (result.outputs["kept"], result.outputs["dropped"]) == (201, {"near_duplicate": 99_999})
    assert result.details["findings"]["clusters"][0]["kept"]["origin"] == "a.jsonl:1"


def test_every_rule_gives_its_reason_and_the_report_shows_them_safely(pipeline):
    question, attack = page("question", 15), '<script>alert("x")</script> write to ada@example.org '
    rows = {
        "kept": attack + page(1),
        "near": attack + page(1) + " more",
        "copy of near": attack + page(1) + " more",
        "<b>junk</b>": "buy now " * 100,
        "leak": f"{page(2)} {question.upper()}",
        "7": "A confidential memo.",
        "copy of 7": "A confidential memo.",
    }
    write_jsonl(pipeline.lake / "<i>.jsonl", [{"id": k, "text": text} for k, text in rows.items()] + documents(200))
    write_jsonl(pipeline.lake / "b.jsonl", [{"text": ""}])
    write_jsonl(pipeline.folder / "test.jsonl", [{"question": question}])
    pipeline.settings["tokenizer"] = {"vocab_size": 300}
    pipeline.settings["curate"] = {"redact_pii": True, "decontaminate": ["test.jsonl"], "exclude": [7]}
    with pytest.raises(UsageError, match="curated nothing yet"):
        write_latest(pipeline.home)
    result = lakemill.run(pipeline.save(), until="tokenize")

    kept = next(row for row in pipeline.rows("curated") if row["key"] == "kept")
    assert kept["text"] == rows["kept"].replace("ada@example.org", "[EMAIL]")
    assert kept["doc_id"] == pipeline.rows("raw")[0]["doc_id"]
    assert {row["key"]: (row["reason"], row["duplicate_of"]) for row in pipeline.rows("dropped")} == {
        "near": ("near_duplicate", kept["doc_id"]),
        "copy of near": ("exact_duplicate", kept["doc_id"]),
        "<b>junk</b>": ("repetitive", None),
        "leak": ("contaminated", None),
        "7": ("excluded", None),
        "copy of 7": ("excluded", None),
    }
    stored = [file.read_bytes() for file in Path(pipeline.home.pipeline.uri).rglob("*") if file.is_file()]
    assert not any(word in content for content in stored for word in (b"buy now", b"alert(", b"confidential"))

    printed = CliRunner().invoke(data.app, ["report", "--config", str(pipeline.save()), "--json"]).stdout
    html = Path(json.loads(printed)["report"]).read_text()
    tokens = sum(shard["tokens"] for shard in result.stages["tokenize"].outputs["shards"])
    for shown in ("&lt;script&gt;alert", "&lt;i&gt;.jsonl:4", "buy now", "[EMAIL]", "empty_text", f">{tokens:,}<"):
        assert shown in html
    assert re.findall(r"<tr><td>(?:Rows|Acc|After)[^<]*</td><td[^>]*>(\d+)", html) == [
        *map(str, [208, 207, 205, 204, 203, 202, 201])
    ]
    assert not re.search(r"<script|<i>\.|ada@|confidential|https?:|src=|href=", html)

    pipeline.settings["curate"]["redact_pii"] = False
    again = lakemill.run(pipeline.save(), until="tokenize").stages["tokenize"].outputs["shards"]
    assert "ada@example.org" in str(pipeline.column("curated", "text"))
    assert sum(shard["tokens"] for shard in again) != tokens


def test_dropping_too_much_of_a_source_stops_the_stage_and_commits_nothing(pipeline, monkeypatch, capsys):
    write_jsonl(pipeline.lake / "a.jsonl", documents(30) * 2)
    pipeline.settings["curate"] = {"filters": "gopher"}
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with pytest.raises(
        UsageError, match=r'60 of the 60 .* "docs"(.|\n)*60 gopher_min_words, such as a.jsonl:'
    ) as error:
        pipeline.run("curate")
    assert "tells of" in capsys.readouterr().err and "tells of" not in str(error.value)
    pipeline.settings["curate"] = {"dedup": "exact", "max_dropped_share": 0.4}
    with pytest.raises(UsageError, match="30 exact_duplicate"):
        pipeline.stage("curate")
    assert pipeline.rows("curated") == pipeline.rows("dropped") == []


def test_reuse_makes_an_earlier_result_current_unless_it_is_gone_or_was_trained_on(pipeline):
    write_jsonl(pipeline.lake / "a.jsonl", documents(40) * 2)
    pipeline.settings["curate"] = QUICK | {"validation_fraction": 0.5}
    exact = pipeline.run("curate")
    pipeline.settings["curate"]["dedup"] = "none"
    all_rows = pipeline.run("curate")
    assert len(pipeline.rows("curated")) == 80
    with without_spark():
        assert stage("curate").reuse(pipeline.context("curate"), exact)
    assert (len(pipeline.rows("curated")), len(pipeline.rows("dropped"))) == (40, 40)

    expire(pipeline.home, set(), dry_run=False)
    assert not stage("curate").reuse(pipeline.context("curate"), all_rows)
    pipeline.settings["curate"]["validation_fraction"] = 0.1
    pipeline.run("curate")
    assert not stage("curate").reuse(pipeline.context("curate"), exact)


def test_expiry_frees_old_snapshots_and_orphans_and_nothing_else(pipeline):
    pipeline.settings["curate"] = QUICK
    results = []
    for start in (0, 100, 200):
        write_jsonl(pipeline.lake / "a.jsonl", [*documents(10, start), {"text": ""}, *documents(1, start)])
        results.append(pipeline.run("curate").read(Curated))
    tables = Tables(pipeline.home)
    orphan = tables.data("raw") / "crashed" / "docs.parquet"
    orphan.write_bytes(b"half a file")
    before = {name: pipeline.rows(name) for name in ("raw", "rejects", "curated", "dropped")}

    keep = {results[0].snapshot_id}
    would = expire(pipeline.home, keep, dry_run=True)
    assert orphan.exists()
    assert expire(pipeline.home, keep, dry_run=False) == would > 0
    assert expire(pipeline.home, keep, dry_run=False) == 0
    assert not orphan.exists() and {name: pipeline.rows(name) for name in before} == before
    texts = [pq.read_table(file).to_pylist() for file in (pipeline.folder / ".lakemill").rglob("*.parquet")]
    assert "Document 0 " in str(texts) and "Document 100 " not in str(texts)
    assert len(tables.load("raw").scan(snapshot_id=results[0].raw_snapshot_id).to_arrow()) == 11
    assert pipeline.ingest().idle and pipeline.run("curate").outputs["kept"] == 10


def test_stock_pyiceberg_reads_the_tables(pipeline):
    write_jsonl(pipeline.lake / "a.jsonl", documents(20))
    pipeline.run("curate")
    catalog = SqlCatalog("lakemill", uri=f"sqlite:///{pipeline.folder}/.lakemill/catalog.db")
    for name in ("raw", "curated"):
        rows = catalog.load_table(f"test.{name}").scan().to_arrow().to_pylist()
        for row in rows if name in ("raw", "curated") else ():  # `data dump` shows these two columns otherwise
            assert (row["metadata"], row.pop("field_sizes", None)) == (None, None)
            row["metadata"] = {}
        assert sorted(rows, key=str) == sorted(pipeline.rows(name), key=str)
    wanted = rows[0]["doc_id"]
    scan = catalog.load_table("test.curated").scan(f"doc_id = '{wanted}' and source = 'docs'")
    assert scan.to_arrow()["doc_id"].to_pylist() == [wanted]


@given(st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.integers(0, 1), st.booleans()), min_size=1))
def test_keyed_updates_leave_what_replaying_the_messages_into_a_dict_leaves(messages):
    rows, expected = [], {}
    for n, (key, partition, tombstone) in enumerate(messages):
        tombstone = tombstone and key is not None
        row = {"source": "s", "update_key": key, "input": f"t/{partition}", "position": n, "timestamp": n}
        rows.append(row | {"tombstone": tombstone, "reason": "tombstone" if tombstone else None})
        expected[key or n] = None if tombstone else n
    table = pa.Table.from_pylist(rows[::-1])
    table = table.cast(pa.schema(f.with_type(pa.string()) if f.type == pa.null() else f for f in table.schema))
    kept, _ = rules.partition(rules.drop_replaced(table))
    assert set(kept["position"].to_pylist()) == set(expected.values()) - {None}
