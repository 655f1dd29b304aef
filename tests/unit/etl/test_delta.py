"""Delta tables as sources, against what `deltalake` itself reads."""

import shutil
from datetime import date
from unittest import mock

import pyarrow as pa
import pytest
from deltalake import DeltaTable, WriterProperties

from lakemill.errors import UsageError
from lakemill.storage import locate
from lakemill.storage.problems import Depth, Repairs
from lakemill_etl.ingestion import pieces, table_folders
from lakemill_etl.integrity.rereading import recover
from lakemill_etl.readers.rows import ReadOptions
from lakemill_etl.report.inspection import preview
from support.delta import actions, append, commit, delete_by_vector, edit_schema, live_rows
from support.etl import KEEP_ALL, Pipeline, documents, health_checks, write_jsonl
from support.sparkless import sparkless


@pytest.fixture
def pipeline(tmp_path):
    with sparkless():
        yield Pipeline(tmp_path, curate=KEEP_ALL)


@pytest.fixture
def table(pipeline):
    return pipeline.lake / "posts"


def posts(count, start=0):
    return [row | {"part": f"p {number % 2}/é"} for number, row in enumerate(documents(count, start), start)]


def texts(rows):
    return sorted(row["text"] for row in rows)


def test_curated_follows_a_table_through_every_kind_of_commit(pipeline, table):
    def run():
        """Return how many files the run read."""
        pipeline.run("curate")
        curated = {(row["key"], row["text"], row["metadata"]["part"]) for row in pipeline.rows("curated")}
        assert curated == {(row["id"], row["text"], row["part"]) for row in live_rows(table)}
        assert len(pipeline.rows("raw")) == len(curated)
        return pipeline.outcomes["ingest_lake"].outputs["files"]

    pipeline.source.update(path="lake/posts", metadata=["part"])
    append(table, posts(20), partition_by=["part"], configuration={"delta.enableChangeDataFeed": "true"})
    assert run() == 2
    append(table, posts(10, 20))
    assert run() == 2
    DeltaTable(table).update({"text": "'Edited.'"}, predicate="id = 'd3'")
    assert run() == 1
    DeltaTable(table).delete("id IN ('d4', 'd6')")
    assert run() == 1
    changes = pa.Table.from_pylist([posts(1, 21)[0] | {"text": "Merged."}, *posts(1, 31)])
    merge = DeltaTable(table).merge(changes, "t.id = s.id", source_alias="s", target_alias="t")
    merge.when_matched_update_all().when_not_matched_insert_all().execute()
    run()
    assert DeltaTable(table).optimize.compact()["numFilesRemoved"] >= 4
    assert run() == 0
    DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert run() == 0
    append(table, posts(1, 40))
    assert run() == 1
    DeltaTable(table).optimize.compact()
    assert run() == 0
    DeltaTable(table).delete("id = 'd5'")
    assert run() == 1
    DeltaTable(table).delete("id = 'd8'")
    DeltaTable(table).optimize.z_order(["id"])
    DeltaTable(table).create_checkpoint()
    run()
    assert pipeline.outcomes["ingest_lake"].outputs["delta_versions"] == {str(table): DeltaTable(table).version()}
    DeltaTable(table).delete()
    assert pipeline.ingest().outputs["vanished"] == 0 and pipeline.rows("raw") == []


def test_compaction_changes_no_fingerprint_even_among_near_duplicates(pipeline, table):
    pipeline.settings["curate"] = {"filters": "none"}
    pages = [" ".join(f"word{page}x{number}" for number in range(200)) for page in range(6)]
    for edition in range(3):
        append(table, [{"text": f"{page} edition{edition}"} for page in pages])
        pipeline.run("curate")
    before = {name: outcome.content_id for name, outcome in pipeline.outcomes.items()}
    DeltaTable(table).optimize.compact()
    DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False)
    pipeline.run("curate")
    assert {name: outcome.content_id for name, outcome in pipeline.outcomes.items()} == before
    assert texts(pipeline.rows("curated")) == sorted(f"{page} edition0" for page in pages)
    assert pipeline.outcomes["ingest_lake"].idle and not pipeline.outcomes["ingest_lake"].outputs["new_data"]

    for file in pipeline.folder.rglob("raw/data/*/docs.parquet"):  # the files that these came from are gone
        file.unlink()
    recover("docs", Depth.FULL, repairs := Repairs(pipeline.home))
    assert texts(pipeline.rows("raw")) == texts(live_rows(table)) and not repairs.record.lost


def test_deletion_vectors_remove_rows_and_the_others_keep_their_numbers(pipeline, table, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1000)
    groups = WriterProperties(max_row_group_size=7)
    append(table, documents(30), configuration={"delta.enableDeletionVectors": "true"}, writer_properties=groups)
    pipeline.ingest()
    for deleted in ([0, 8], [0, 8, 9, 29]):
        delete_by_vector(table, actions(table, "add")[-1], deleted)
        assert pipeline.ingest().outputs["read"] == 30 - len(deleted)
        assert texts(pipeline.rows("raw")) == texts(live_rows(table))
        assert pipeline.column("raw", "position") == [index + 1 for index in range(30) if index not in deleted]
    shown = list(preview(locate(table.rename(pipeline.lake / "odd [1] 100% é#?")), ReadOptions()))
    assert [f"posts/{row['origin']}" for row in shown] == pipeline.column("raw", "origin")


@pytest.mark.parametrize("mode", ["name", "id"])
def test_mapped_columns_are_followed_through_renames_at_any_depth(pipeline, table, mode):
    def rename(fields):
        page = next(field for field in fields if field["name"] == "page")
        page["name"], (title, body) = "Web Page", page["type"]["fields"]
        title["name"], body["name"] = "body", "title"

    rows = [
        {"page": {"title": f"T{n}", "body": f"B{n}"}, "tags": [{"name": f"tag{n}"}], "day": date(2024, 1, n)}
        for n in (1, 2, 3)
    ]
    rows.append({"page": None, "tags": None, "day": date(2024, 1, 2)})
    append(table, rows, partition_by=["day"], configuration={"delta.columnMapping.mode": mode})
    pipeline.source.update(text_field="page.body", metadata=["tags", "day"], where="day >= '2024-01-02'")
    outputs = pipeline.ingest().outputs
    assert (outputs["not_matching"], outputs["reasons"]) == (1, {"null_text": 1})
    assert {row["text"]: row["metadata"] for row in pipeline.rows("raw")} == {
        f"B{n}": {"tags": [{"name": f"tag{n}"}], "day": f"2024-01-0{n}"} for n in (2, 3)
    }
    edit_schema(table, rename)
    pipeline.source["text_field"] = "Web Page.body"
    pipeline.ingest()
    assert texts(pipeline.rows("raw")) == ["T2", "T3"]
    assert {row["Web Page"]["body"] for row in live_rows(table) if row["Web Page"]} == {"T1", "T2", "T3"}


def test_an_added_column_is_null_in_older_files_and_rereads_nothing_else(pipeline, table):
    append(table, documents(2))
    pipeline.ingest()
    append(table, [{"id": "new", "text": "New.", "license": "mit"}], schema_mode="merge")
    assert pipeline.ingest().outputs["files"] == 1
    pipeline.source["where"] = "license IS NULL"
    assert pipeline.ingest().outputs["not_matching"] == 1 and texts(pipeline.rows("raw")) == texts(documents(2))


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({"path": "lake"}, ["d1", "d2", "d3", "plain"]),
        ({"path": "lake/*"}, ["d1", "d2", "d3", "plain"]),
        ({"path": "lake/**/*.parquet"}, ["d1", "d2", "d3"]),
        ({"path": "lake/**/*.jsonl"}, ["plain"]),
        ({"path": "lake/posts/year=0"}, ["d2"]),
        ({"path": "lake/posts/year=0/*.parquet"}, ["d2"]),
        ({"path": "lake", "exclude": ["year=1"]}, ["d2", "plain"]),
        ({"path": "lake", "exclude": ["posts"]}, ["plain"]),
    ],
)
def test_a_table_is_read_as_one_wherever_the_path_meets_it(pipeline, table, settings, keys):
    append(table, [row | {"year": n % 2} for n, row in enumerate(documents(4))], partition_by=["year"])
    DeltaTable(table).delete("id = 'd0'")
    write_jsonl(pipeline.lake / "a.jsonl", [{"id": "plain", "text": "Plain."}])
    pipeline.source.update(settings)
    assert pipeline.ingest().outputs["skipped"] == 0
    assert sorted(pipeline.column("raw", "key")) == keys


def test_rows_that_were_read_from_a_tables_folder_as_plain_files_are_put_right(pipeline, table):
    append(table, documents(4), configuration={"delta.enableChangeDataFeed": "true"})
    DeltaTable(table).delete("id = 'd0'")
    with mock.patch.object(table_folders, "table_folders", return_value={}):  # as the first release listed it
        pipeline.ingest()
    assert pipeline.column("raw", "key").count("d0") == 2
    assert pipeline.ingest().outputs["new_data"]
    assert texts(pipeline.rows("raw")) == texts(live_rows(table))


def test_a_table_that_was_only_appended_to_keeps_its_fingerprint_from_plain_files(pipeline, table):
    append(table, documents(4))
    with mock.patch.object(table_folders, "table_folders", return_value={}):
        before = pipeline.run("curate") and pipeline.outcomes["ingest_lake"].content_id
    assert pipeline.ingest().content_id == before


def test_a_run_reads_the_version_that_it_pinned_or_says_why_it_cannot(pipeline, table):
    append(table, documents(3))
    pinned = pipeline.context("ingest_lake").pinned
    DeltaTable(table).delete("id = 'd0'")
    DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(UsageError, match=r"version 0 of the Delta table .* is missing.*start a new run"):
        pipeline.stage("ingest_lake", pinned=pinned)
    pinned = pipeline.context("ingest_lake").pinned
    append(table, documents(1, 3))
    pipeline.stage("ingest_lake", pinned=pinned)
    assert pipeline.column("raw", "key") == ["d1", "d2"]

    (table / actions(table, "add")[-1]["path"]).write_bytes(b"not Parquet")
    with pytest.raises(UsageError, match="is damaged"):
        pipeline.ingest()
    assert pipeline.column("raw", "key") == ["d1", "d2"]


def test_a_shallow_clone_is_read_from_the_original_files(pipeline, table, tmp_path):
    append(original := tmp_path / "original", documents(3))
    shutil.copytree(original / "_delta_log", table / "_delta_log")
    [add] = actions(table, "add")
    moved = add | {"path": (original / add["path"]).as_uri()}
    commit(table, {"remove": {"path": add["path"], "dataChange": True}}, {"add": moved})
    pipeline.ingest()
    assert texts(pipeline.rows("raw")) == texts(documents(3))


def test_a_table_that_deltalake_cannot_read_is_refused_with_the_cause(pipeline, table):
    append(table, documents(1))
    assert f"Delta table {table} at version 0" in health_checks(pipeline.home)["source docs"]()
    features = {"readerFeatures": ["future"], "writerFeatures": ["future"]}
    commit(table, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(UsageError, match=r"Cannot read the Delta table .*posts: .*'future'.*exclude"):
        pipeline.ingest()
