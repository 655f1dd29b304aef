"""Deduplication, the held-out split, and the tables that hold the result."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyiceberg.catalog.sql import SqlCatalog

from lakemill.artifacts import Curated
from lakemill.errors import UsageError
from lakemill_etl.curation import job, rules
from lakemill_etl.curation.split import RESERVED, TRAIN, Spares, top_up
from lakemill_etl.expiry import expire
from lakemill_etl.stages import curate
from lakemill_etl.tables.store import Tables
from support.etl import Pipeline, documents, without_spark, write_jsonl


@pytest.fixture
def pipeline(tmp_path):
    return Pipeline(tmp_path)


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
    pipeline.settings["curate"] = {"validation_fraction": 0.1}
    old = write_jsonl(pipeline.lake / "a.jsonl", documents(300))
    result = pipeline.run("curate").read(Curated)
    first, rows = held_out(pipeline), pipeline.rows("curated")
    assert first == {row["key"] for row in rows if int(row["doc_id"][8:16], 16) < 0.1 * 2**32}
    assert {key for file in result.held_out_files for key in pq.read_table(file)["key"].to_pylist()} == first

    pipeline.settings["curate"] = {"validation_fraction": 0.9}
    write_jsonl(old, documents(100, 300))  # the first documents leave for a while
    pipeline.run("curate")
    write_jsonl(pipeline.lake / "back.jsonl", documents(300))
    pipeline.run("curate")
    new = {row["id"] for row in documents(100, 300)}
    assert held_out(pipeline) - new == first and len(held_out(pipeline) & new) > 75


def test_each_small_source_holds_out_a_document_and_keeps_it_held_out(pipeline):
    pipeline.settings["curate"] = {"validation_fraction": 0.0}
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
        top_up({"a": Spares(train=1, never_trained=["1"])})
    with pytest.raises(UsageError, match="Add a new document"):
        top_up({"a": Spares(train=9)})
    assert top_up({"a": Spares(1, 0, ["2"]), "b": Spares(1, 0, ["1"])}) == {"1": RESERVED}
    assert top_up({"a": Spares(0, 2, [], ["1", "2"])}) == {"1": TRAIN}
    assert top_up({"a": Spares(0, 1, [], ["1"]), "b": Spares(1, 0)}) == {}


def test_the_result_depends_neither_on_the_buckets_nor_on_where_the_files_are(tmp_path, monkeypatch):
    def build(folder):
        pipeline = Pipeline(tmp_path / folder, tokenizer={"vocab_size": 300})
        write_jsonl(pipeline.lake / "a.jsonl", documents(200) + documents(20))
        pipeline.run("tokenize")
        ids = {name: outcome.content_id for name, outcome in pipeline.outcomes.items()}
        return ids, pipeline.rows("curated"), pipeline.rows("dropped")

    whole = build("one")
    monkeypatch.setattr(job, "RANGE_BYTES", 15_000)
    assert build("several") == whole
    assert len(list((tmp_path / "several").rglob("docs-train.parquet"))) == 8


def test_reuse_makes_an_earlier_result_current_unless_it_is_gone_or_was_trained_on(pipeline):
    write_jsonl(pipeline.lake / "a.jsonl", documents(40) * 2)
    pipeline.settings["curate"] = {"validation_fraction": 0.5}
    exact = pipeline.run("curate")
    pipeline.settings["curate"]["dedup"] = "none"
    everything = pipeline.run("curate")
    assert len(pipeline.rows("curated")) == 80
    with without_spark():
        assert curate.reuse(pipeline.context("curate"), exact)
    assert (len(pipeline.rows("curated")), len(pipeline.rows("dropped"))) == (40, 40)

    expire(pipeline.home, set(), dry_run=False)
    assert not curate.reuse(pipeline.context("curate"), everything)
    pipeline.settings["curate"]["validation_fraction"] = 0.1
    pipeline.run("curate")
    assert not curate.reuse(pipeline.context("curate"), exact)


def test_expiry_frees_old_snapshots_and_orphans_and_nothing_else(pipeline):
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
        rows.append(row | {"tombstone": tombstone, "text": "x", "reason": "tombstone" if tombstone else None})
        expected[key or n] = None if tombstone else n
    table = pa.Table.from_pylist(rows[::-1])
    table = table.cast(pa.schema(f.with_type(pa.string()) if f.type == pa.null() else f for f in table.schema))
    kept, _ = rules.partition(rules.drop_replaced(table))
    assert set(kept["position"].to_pylist()) == set(expected.values()) - {None}
