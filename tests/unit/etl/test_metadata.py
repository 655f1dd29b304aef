"""Metadata and `where`, from a lake into `raw` and `curated`."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from lakemill.errors import UsageError
from lakemill_etl.maintenance.compaction import merge_small_files
from lakemill_etl.report.page import render
from lakemill_etl.tables.store import Tables
from support.duck import iceberg_rows
from support.etl import KEEP_ALL, Pipeline, documents, stage, write_jsonl
from support.sparkless import sparkless

RULES = """
def open_only(texts, metadata):
    return [row.get("license") != "closed" for row in metadata]

def released(texts, shortest=3):
    return [len(text) >= shortest for text in texts.to_pylist()]
"""


@pytest.fixture
def pipeline(tmp_path):
    with sparkless():
        pipeline = Pipeline(tmp_path, curate=dict(KEEP_ALL))
        pipeline.source["metadata"] = ["license"]
        yield pipeline


def licensed(count, license, start=0):
    return [row | {"license": license} for row in documents(count, start)]


def licences(pipeline, table="curated"):
    return {row["key"]: row["metadata"].get("license") for row in pipeline.rows(table)}


def test_every_row_is_accepted_rejected_or_not_matching_and_a_new_condition_reads_again(pipeline):
    write_jsonl(pipeline.lake / "a.jsonl", [*licensed(2, "mit"), *licensed(3, "gpl", 2), {"license": "mit"}, {}])
    pq.write_table(pa.Table.from_pylist(licensed(2, "mit", 5) + licensed(1, None, 7)), pipeline.lake / "b.parquet")
    (pipeline.lake / "notes.md").write_text("A file has no licence.")
    pipeline.source["where"] = "license = 'mit'"
    outcome = pipeline.ingest()
    assert [outcome.outputs[key] for key in ("read", "accepted", "rejected", "not_matching")] == [11, 4, 1, 6]
    assert "6 left out by `where`" in outcome.summary
    assert licences(pipeline, "raw") == dict.fromkeys(["d0", "d1", "d5", "d6"], "mit")
    pipeline.source["where"] = "license = 'gpl' OR license IS NULL AND text LIKE 'A%'"
    pipeline.run("curate")
    assert licences(pipeline) == {"d2": "gpl", "d3": "gpl", "d4": "gpl", "notes.md": None}
    write_jsonl(pipeline.lake / "c.jsonl", licensed(2, "mit", 8))
    pipeline.run("curate")
    step = render(pipeline.home, pipeline.outcomes).partition("Chosen by where")[2]
    assert re.findall(r'"n">(\d+)<', step)[:2] == ["4", "9"]  # of all 13 rows, and not only the latest run's


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    ("key", "value"),
    [("where", "licence = 'mit'"), ("where", "licence IS NULL OR id = 'd0'"), ("text_field", ["licence", "text"])],
)
def test_a_column_that_no_row_has_is_refused_with_those_that_exist(pipeline, suffix, key, value):
    rows, file = licensed(3, "mit"), pipeline.lake / f"a.{suffix}"
    if suffix == "csv":
        file.write_text("\n".join(map(",".join, [rows[0], *(row.values() for row in rows)])))
    else:
        write_jsonl(file, rows) if suffix == "jsonl" else pq.write_table(pa.Table.from_pylist(rows), file)
    pipeline.source[key] = value
    with pytest.raises(UsageError, match=rf'column "licence" \(found: id, text, license\). Correct sources\[0\].{key}'):
        pipeline.ingest()
    assert pipeline.rows("raw") == []


def test_an_iceberg_tables_rows_are_chosen_and_described_too(pipeline):
    uri, rows = (
        f"sqlite:///{pipeline.folder}/theirs.db",
        pa.Table.from_pylist(licensed(1, "mit") + licensed(2, "gpl", 1)),
    )
    catalog = SqlCatalog("lakemill", uri=uri, warehouse=f"file://{pipeline.folder}/theirs")
    catalog.create_namespace("web")
    catalog.create_table("web.pages", rows.schema).append(rows)
    pipeline.source.update(path=None, iceberg={"table": "web.pages", "catalog": {"uri": uri}}, where="license <> 'gpl'")
    assert pipeline.ingest().outputs["not_matching"] == 2
    assert licences(pipeline, "raw") == {"d0": "mit"}


def test_a_later_file_without_the_column_is_left_out_as_in_a_rebuild(pipeline):
    pipeline.source["where"] = "license = 'mit'"
    write_jsonl(pipeline.lake / "a.jsonl", licensed(3, "mit"))
    pipeline.ingest()
    write_jsonl(pipeline.lake / "b.jsonl", documents(2, 3))
    outputs = pipeline.ingest().outputs
    assert (outputs["read"], outputs["not_matching"], outputs["warnings"]) == (2, 2, [])


def test_a_metadata_column_that_no_row_has_is_null_and_warned_of(pipeline):
    write_jsonl(pipeline.lake / "a.jsonl", documents(1))
    [warning] = pipeline.ingest().outputs["warnings"]
    assert 'column "license" (found: id, text)' in warning
    assert pipeline.column("raw", "metadata") == [{"license": None}]


def test_a_condition_that_does_not_parse_is_refused_before_anything_is_read(pipeline):
    write_jsonl(pipeline.lake / "a.jsonl", documents(1))
    pipeline.source["where"] = "license IN ('mit'"
    with pytest.raises(UsageError, match="not valid SQL"):
        stage("ingest_lake").pin(pipeline.home)


def test_a_change_of_metadata_alone_reaches_curated_and_leaves_the_dataset_as_it_was(pipeline):
    pipeline.settings["sources"].append({"name": "copies", "path": "copies"})
    write_jsonl(pipeline.lake / "a.jsonl", licensed(20, "mit"))
    write_jsonl(pipeline.folder / "copies" / "a.jsonl", documents(5, 50))
    pipeline.run("curate")
    write_jsonl(pipeline.folder / "copies" / "b.jsonl", documents(20))  # seen later, so these must go on losing
    before, ingested = pipeline.run("curate"), pipeline.outcomes["ingest_lake"]
    write_jsonl(pipeline.lake / "a.jsonl", licensed(1, "gpl") + licensed(19, "mit", 1))
    assert pipeline.run("curate").content_id == before.content_id
    assert pipeline.outcomes["ingest_lake"].content_id != ingested.content_id  # or curation would stay cached
    assert [licences(pipeline)[key] for key in ("d0", "d1", "d50")] == ["gpl", "mit", None]
    del pipeline.source["metadata"]
    assert pipeline.run("curate").content_id == before.content_id
    assert pipeline.column("curated", "metadata") == [{}] * 25


def test_a_filter_may_read_metadata_and_its_verdicts_follow_a_change(pipeline):
    (pipeline.folder / "rules.py").write_text(RULES)
    pipeline.settings["curate"]["custom_filters"] = ["rules.py:released", "rules.py:open_only"]
    rows = [{"text": "no"}, *licensed(2, "closed"), *licensed(9, "mit", 1)]  # d1 comes under both licences
    write_jsonl(pipeline.lake / "a.jsonl", rows)
    assert pipeline.run("curate").outputs["dropped"] == {"custom_open_only": 2, "custom_released": 1}
    assert licences(pipeline) == {f"d{n}": "mit" for n in range(1, 10)}
    write_jsonl(pipeline.lake / "a.jsonl", [*rows[:-1], *licensed(1, "closed", 9)])
    pipeline.run("curate")
    assert licences(pipeline) == {f"d{n}": "mit" for n in range(1, 9)}


def test_files_from_before_the_column_merge_with_newer_ones(pipeline):
    del pipeline.source["metadata"]
    for number in range(10):
        write_jsonl(pipeline.lake / f"{number}.jsonl", documents(2, 2 * number))
        pipeline.ingest()
    tables, before = Tables(pipeline.home), pipeline.rows("raw")
    for part in tables.parts(tables.load("raw"))[::2]:
        pq.write_table(pq.ParquetFile(part.uri).read().drop_columns(["metadata", "field_sizes"]), part.uri)
    assert merge_small_files(pipeline.home, brief=False).files == 10
    assert pipeline.rows("raw") == before


def test_duckdb_reads_every_table_as_dump_does_after_rows_have_been_replaced(pipeline):
    write_jsonl(pipeline.lake / "a.jsonl", licensed(9, "mit"))
    write_jsonl(pipeline.lake / "b.jsonl", [*licensed(9, "gpl", 8), {"text": None}])
    pipeline.run("curate")
    write_jsonl(pipeline.lake / "a.jsonl", licensed(7, "cc-by", 2))
    pipeline.run("curate")
    for table in ("raw", "rejects", "curated", "dropped"):
        ours = sorted(pipeline.rows(table), key=lambda row: row["origin"])
        theirs = iceberg_rows(pipeline.folder / ".lakemill", f"test.{table}")
        parsed = [{key: json.loads(row[key]) if key == "metadata" else row[key] for key in ours[0]} for row in theirs]
        assert parsed == ours
