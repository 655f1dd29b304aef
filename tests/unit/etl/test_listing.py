"""Which of a lake's files are read, what their folders add, and how the others are accounted for."""

import json
import zipfile

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from lakemill import extras
from lakemill.errors import UsageError
from lakemill_etl.lineage.fates import trace_document
from lakemill_etl.report.page import render
from support.etl import KEEP_ALL, Pipeline, documents, health_checks, write_jsonl
from support.sparkless import sparkless


@pytest.fixture
def pipeline(tmp_path):
    with sparkless():
        yield Pipeline(tmp_path, curate=KEEP_ALL)


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def write_parquet(file, rows):
    write(file)
    pq.write_table(pa.Table.from_pylist(rows), file)


def test_partition_folders_are_columns(pipeline):
    write_jsonl(pipeline.lake / "year=2023" / "site=a" / "0.jsonl", [{"text": "Old"}])
    write_parquet(pipeline.lake / "year=2024" / "site=a%2Fb%20c" / "0.parquet", [{"text": "Parquet"}])
    write(pipeline.lake / "year=2024" / "site=__HIVE_DEFAULT_PARTITION__" / "0.csv", "text\nCSV\n")
    write(pipeline.lake / "year=10000" / "site=d" / "a=b.txt", "Text")
    pipeline.source.update(metadata=["site"], where="year >= 2024")
    assert pipeline.ingest().outputs["not_matching"] == 1
    sites = {row["text"]: row["metadata"]["site"] for row in pipeline.rows("raw")}
    assert sites == {"Parquet": "a/b c", "CSV": None, "Text": "d"}
    pipeline.source["where"] = "yeer >= 2024"
    with pytest.raises(UsageError, match=r'column "yeer" \(found: .*year'):
        pipeline.ingest()


def test_a_change_of_metadata_alone_reaches_the_rows_and_keeps_their_age(pipeline):
    write_jsonl(pipeline.lake / "a.jsonl", [row | {"license": "mit"} for row in documents(4)])
    pipeline.run("curate")
    ages = pipeline.column("raw", "generation")
    pipeline.source["metadata"] = ["license"]
    pipeline.run("curate")
    assert pipeline.column("curated", "metadata") == [{"license": "mit"}] * 4
    assert pipeline.column("raw", "generation") == ages


def test_include_reads_further_files_as_text_until_it_is_taken_back(pipeline):
    for name in ("src/a.py", "src/Makefile", "other/Makefile", "src/logo.png", "README.md"):
        write(pipeline.lake / name, f"# {name}")
    write_jsonl(pipeline.lake / "src" / "rows.jsonl", [{"text": "A row"}])
    pipeline.source["include"] = ["*.py", "src/*"]
    assert sorted(pipeline.ingest().outputs["skipped_files"]) == ["other/Makefile", "src/logo.png"]
    assert pipeline.column("raw", "text") == ["# README.md", "# src/Makefile", "# src/a.py", "A row"]
    del pipeline.source["include"]
    assert pipeline.ingest().outputs["vanished"] == 0
    assert pipeline.column("raw", "text") == ["# README.md", "A row"]


@pytest.mark.parametrize(
    "described_by",
    [
        {"README.md": "---\nlicense: mit\nconfigs:\n- config_name: default\n---\n# Card"},
        {"README.md": "# Card", "dataset_info.json": '{"features": {}}', "state.json": "{}"},
    ],
)
def test_a_hugging_face_datasets_card_and_info_are_not_data(pipeline, described_by):
    write_parquet(pipeline.lake / "facts" / "data" / "train-00000-of-00001.parquet", documents(3))
    for name, text in described_by.items():
        write(pipeline.lake / "facts" / name, text)
    write(pipeline.lake / "README.md", "---\ntitle: Our lake\n---\nconfigs: are described below.")
    outputs = pipeline.ingest().outputs
    assert (outputs["accepted"], outputs["rejected"], outputs["skipped"]) == (4, 0, len(described_by))
    pipeline.source["path"] = "lake/facts"
    assert pipeline.ingest().outputs["read"] == 3


def test_hudi_and_iceberg_folders_are_refused_by_name_until_excluded(pipeline):
    write(pipeline.lake / "a.txt", "Plain")
    write_parquet(pipeline.lake / "trips" / "city=x" / "0.parquet", documents(1))
    write(pipeline.lake / "trips" / ".hoodie" / "hoodie.properties")
    catalog = SqlCatalog("theirs", uri=f"sqlite:///{pipeline.folder}/theirs.db", warehouse=f"file://{pipeline.lake}")
    catalog.create_namespace("web")
    rows = pa.Table.from_pylist(documents(1))
    catalog.create_table("web.pages", rows.schema).append(rows)
    for settings, name in [
        ({"path": "lake/trips/city=x"}, "Hudi"),
        ({"path": "lake/web/pages/data"}, "Iceberg"),
        ({"path": "lake", "exclude": ["web"]}, "Hudi"),
        ({"path": "lake/**/*.parquet", "exclude": ["trips"]}, "Iceberg"),
    ]:
        pipeline.source.update(settings)
        with pytest.raises(UsageError, match=rf"is an Apache {name} table.*sources\[0\].exclude"):
            pipeline.ingest()
    pipeline.source.update(path="lake", exclude=["web", "trips"])
    assert pipeline.ingest().outputs["accepted"] == 1


def test_only_the_committed_files_of_a_spark_streams_sink_are_read(pipeline):
    def log(batch, *names):
        entries = [json.dumps({"path": f"hdfs://elsewhere/sink/{name}", "action": "add"}) for name in names]
        write(pipeline.lake / "sink" / "_spark_metadata" / batch, "\n".join(["v1", *entries]))

    for name in ("expired", "first", "second one", "failed"):
        write_jsonl(pipeline.lake / "sink" / f"{name}.json", [{"text": name}])
    pipeline.ingest()
    log("8", "expired.json")
    log("9.compact", "first.json")
    log("10", "second%20one.json")
    assert pipeline.ingest().outputs["skipped_files"] == ["sink/expired.json", "sink/failed.json"]
    assert pipeline.column("raw", "text") == ["first", "second one"]
    write(pipeline.lake / "sink" / "_spark_metadata" / "11", "v1\n{")
    with pytest.raises(UsageError, match="sink of a Spark stream"):
        pipeline.ingest()


def test_skipped_and_deleted_files_show_in_the_outputs_the_report_doctor_and_trace(pipeline):
    write_jsonl(pipeline.lake / "stays.jsonl", documents(3))
    gone = write_jsonl(pipeline.lake / "gone.jsonl", documents(2, 3))
    write(pipeline.lake / "<photo>.png")
    with zipfile.ZipFile(pipeline.lake / "a.zip", "w") as archive:
        archive.writestr("logo.png", "")
    pipeline.ingest()
    gone.unlink()
    pipeline.run("curate")
    outputs = pipeline.outcomes["ingest_lake"].outputs
    assert (outputs["skipped"], outputs["skipped_files"]) == (2, ["<photo>.png", "a.zip/logo.png"])
    assert (outputs["vanished"], outputs["vanished_files"], outputs["vanished_rows"]) == (1, ["gone.jsonl"], 2)
    page = render(pipeline.home, pipeline.outcomes)
    assert "&lt;photo&gt;.png" in page and "1 file, whose 2 rows stay in training" in page
    diagnosis = health_checks(pipeline.home)["source docs"]()
    assert (
        "skipped: 2 files (<photo>.png, " in diagnosis and "2 rows still in training: 1 file (gone.jsonl)" in diagnosis
    )
    assert [trace_document(pipeline.home, key).file_deleted for key in ("d0", "d3")] == [False, True]
    assert trace_document(pipeline.home, "<photo>.png").fate == "skipped"
    write_jsonl(gone, documents(2, 3))
    assert pipeline.ingest().outputs["vanished"] == 0


def test_stray_files_of_other_formats_never_stop_a_lake_but_a_lake_of_them_is_judged(pipeline):
    pipeline.settings["ingest"] = {"max_rejected_share": 0}
    write(pipeline.lake / "a.txt", "Plain")
    write(pipeline.lake / "broken.pdf", "%PDF-1.4 and no more")
    write(pipeline.lake / "broken.zip", "PK")
    with open(pipeline.lake / "figures.avro", "wb") as file:
        schema = {"type": "record", "name": "Figure", "fields": [{"name": "amount", "type": "int"}]}
        fastavro.writer(file, schema, [{"amount": number} for number in range(50)])
    outputs = pipeline.ingest().outputs
    assert (outputs["accepted"], outputs["rejected"], len(pipeline.rows("rejects"))) == (1, 52, 52)
    write_jsonl(pipeline.lake / "b.jsonl", [{"text": 1}])
    with pytest.raises(UsageError, match="1 of 1 new rows"):
        pipeline.ingest()
    pipeline.source["path"] = "lake/*.avro"
    with pytest.raises(UsageError, match=r"found: amount"):
        pipeline.ingest()


def test_a_missing_extra_is_named_and_stops_only_a_source_that_has_nothing_else(pipeline, monkeypatch):
    monkeypatch.setitem(extras.EXTRAS, "documents", ("a_parser_that_is_not_installed",))
    write(pipeline.lake / "paper.pdf")
    with pytest.raises(UsageError, match=r'pip install "\.\[documents\]"'):
        pipeline.ingest()
    write(pipeline.lake / "a.txt", "Plain")
    outcome = pipeline.ingest()
    assert outcome.outputs["skipped_files"] == ["paper.pdf"] and '"documents" extra' in outcome.outputs["warnings"][0]
