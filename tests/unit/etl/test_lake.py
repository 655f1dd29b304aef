"""Lake ingestion, on a real Spark and a real catalog."""

import gzip
import io
import json
import os
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyiceberg.catalog.sql import SqlCatalog

from lakemill.errors import LakemillError, UsageError
from lakemill_etl.ingestion import lake, ledger, pieces
from lakemill_etl.ingestion.listing import decoded, list_files
from lakemill_etl.spark import jobs
from lakemill_etl.spark.java import find_java
from support import delta
from support.etl import Pipeline, addresses_served, documents, health_checks, without_spark, write_jsonl


@pytest.fixture
def pipeline(tmp_path):
    return Pipeline(tmp_path / "odd [1] 100% é#?")


def counts(outcome):
    return outcome.outputs["read"], outcome.outputs["accepted"], outcome.outputs["rejected"]


def test_a_messy_lake_is_accounted_for_row_by_row(pipeline, caplog):
    folder = pipeline.lake
    write_jsonl(folder / "year=2024" / "a b%20c [1].jsonl", [{"id": 1, "text": "one"}, {"text": None}, {"text": "two"}])
    (folder / "résumé.csv").write_text("Text;id;extra\nthree;007;café\n", "cp1252")
    pq.write_table(pa.table({"id": [1.5], "text": ["four"], "extra": [[1]]}), folder / "p.parquet")
    (folder / "_index.md").write_text("five")
    (folder / os.fsdecode(b"caf\xe9.txt")).write_text("six")
    for name in ("_SUCCESS", ".p.parquet.crc", ".DS_Store", "photo.png", "_temporary/0.jsonl", ".git/HEAD.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"\x89junk")
    outcome = pipeline.ingest()
    assert counts(outcome) == (7, 6, 1)
    assert "Read résumé.csv as Windows-1252" in caplog.text
    assert (outcome.outputs["reasons"], outcome.outputs["skipped_files"]) == ({"null_text": 1}, ["photo.png"])
    assert [(row["origin"], row["key"], row["text"]) for row in pipeline.rows("raw")] == [
        ("_index.md", "_index.md", "five"),
        ("caf\\xe9.txt", "caf\\xe9.txt", "six"),
        ("p.parquet:1", "1.5", "four"),
        ("résumé.csv:2", "007", "three"),
        ("year=2024/a b%20c [1].jsonl:1", "1", "one"),
        ("year=2024/a b%20c [1].jsonl:3", None, "two"),
    ]
    assert pipeline.column("rejects", "origin") == ["year=2024/a b%20c [1].jsonl:2"]


def file_of(suffix, rows):
    """Each row is its text and what is wrong with it, if anything."""
    values = [{None: text.encode(), "blank": b" ", "bad byte": b"\xff"}.get(fault) for text, fault in rows]
    if suffix == "parquet":
        pq.write_table(pa.table({"text": pa.array(values, pa.binary())}), output := io.BytesIO(), row_group_size=2)
        return output.getvalue()
    if suffix == "csv":
        lines = [b"1,too,many" if value is None else b'1,"%s"' % value.replace(b'"', b'""') for value in values]
        return b"\r\n".join([b"id,text", *lines])
    faulty = {"blank": b'" "', "bad byte": b'"\xff"', "broken": b"oops"}
    lines = [b'{"text": %s}' % faulty.get(fault, json.dumps(text).encode()) for text, fault in rows]
    return b"[" + b",\n".join(lines) + b"]" if suffix == "json" else b"\n".join(lines)


generated_rows = st.lists(
    st.tuples(
        st.text(st.characters(codec="utf-8"), max_size=12).map("text {}".format),
        st.sampled_from([None, None, "blank", "bad byte", "broken"]),
    ),
    min_size=1,
    max_size=6,
)
generated_files = st.tuples(
    st.sampled_from(["jsonl", "json", "csv", "parquet"]), generated_rows, st.sampled_from(["plain", "gzip", "cut"])
)


@settings(max_examples=20)
@given(st.lists(generated_files, min_size=1, max_size=5))
def test_every_row_of_a_generated_and_damaged_lake_lands_in_exactly_one_table(tmp_path_factory, files):
    pipeline = Pipeline(tmp_path_factory.mktemp("generated"), ingest={"max_rejected_share": 1})
    write_jsonl(pipeline.lake / "sound.jsonl", [{"text": "sound"}])
    good, written = ["sound"], 1
    for number, (suffix, rows, packing) in enumerate(files):
        content = file_of(suffix, rows)
        content = {"plain": content, "gzip": gzip.compress(content), "cut": gzip.compress(content)[:-9]}[packing]
        (pipeline.lake / f"{number}.{suffix}{'' if packing == 'plain' else '.gz'}").write_bytes(content)
        good += [text for text, fault in rows if not fault and packing != "cut"]
        written += 1 if packing == "cut" else len(rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_BYTES", 40)
        for module in (pieces, lake):  # the same tasks, without a Spark job for each example
            patch.setattr(module, "run_each", lambda spark, title, function, tasks: list(map(function, tasks)))
        assert counts(pipeline.ingest()) == (written, len(good), written - len(good))
    assert sorted(pipeline.column("raw", "text")) == sorted(good)
    origins = pipeline.column("raw", "origin") + pipeline.column("rejects", "origin")
    assert len(set(origins)) == len(origins) == written


def test_only_new_and_changed_files_are_read_and_a_changed_file_replaces_its_rows(pipeline):
    write_jsonl(pipeline.lake / "a.jsonl", [{"text": "a1"}, {"text": ""}])
    untouched = write_jsonl(pipeline.lake / "b.jsonl", [{"text": "b1"}, {"text": 1}])
    first = pipeline.ingest()
    assert first.outputs["new_data"]

    stat = untouched.stat()
    untouched.write_bytes(b"?" * stat.st_size)  # it would be rejected, if it were opened
    os.utime(untouched, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with without_spark():
        again = pipeline.ingest()
    assert again.idle and counts(again) == (0, 0, 0) and not again.outputs["new_data"]
    assert again.content_id == first.content_id

    os.utime(pipeline.lake / "a.jsonl")
    assert pipeline.ingest().content_id == first.content_id

    write_jsonl(pipeline.lake / "a.jsonl", [{"text": "a2"}])
    write_jsonl(pipeline.lake / "c.jsonl", [{"text": "c1"}])
    assert counts(pipeline.ingest()) == (2, 2, 0)
    assert pipeline.column("raw", "text") == ["a2", "b1", "c1"]
    assert pipeline.column("rejects", "origin") == ["b.jsonl:2"]


def test_a_vanished_file_keeps_its_rows_unless_the_source_says_drop(pipeline):
    for name in "abc":
        (pipeline.lake / f"{name}.txt").write_text(name)
    pipeline.ingest()
    (pipeline.lake / "a.txt").unlink()
    assert pipeline.ingest().idle
    pipeline.source["on_delete"] = "drop"
    assert not pipeline.ingest().idle
    assert pipeline.column("raw", "text") == ["b", "c"]

    pipeline.lake.rename(pipeline.folder / "unmounted")
    with pytest.raises(UsageError, match="does not exist"):
        pipeline.ingest()
    pipeline.source.update(on_delete="keep", exclude=["c.*"])
    pipeline.ingest()
    assert pipeline.column("raw", "text") == ["b"]


def test_an_upload_in_progress_is_reported_and_lands_once_when_whole(pipeline):
    rows = [{"text": os.urandom(500).hex()} for _ in range(3000)]
    whole = gzip.compress("\n".join(map(json.dumps, rows)).encode(), 1)
    (pipeline.lake / "other.txt").write_text("other")
    (pipeline.lake / "a.jsonl.gz").write_bytes(whole[: len(whole) * 6 // 10])
    assert counts(pipeline.ingest()) == (2, 1, 1)
    assert [(row["origin"], row["reason"]) for row in pipeline.rows("rejects")] == [("a.jsonl.gz", "incomplete")]
    assert pipeline.column("raw", "text") == ["other"]

    (pipeline.lake / "a.jsonl.gz").write_bytes(whole)
    complete = pipeline.ingest()
    assert counts(complete) == (3000, 3000, 0) and pipeline.rows("rejects") == []
    assert pipeline.column("raw", "text") == [row["text"] for row in rows] + ["other"]

    (pipeline.lake / "a.jsonl.gz").write_bytes(whole[:-100])
    assert pipeline.ingest().content_id == complete.content_id


def test_a_wrong_text_field_names_the_fields_and_leaves_the_tables_as_they_were(pipeline):
    write_jsonl(pipeline.lake / "a.jsonl", [{"text": "one", "title": "First"}])
    (pipeline.lake / "README.md").write_text("About")
    pipeline.ingest()
    pipeline.source["text_field"] = "body"
    with pytest.raises(UsageError, match=r'no field "body" \(found: text, title\). Set sources\[0\].text_field'):
        pipeline.ingest()
    assert pipeline.column("raw", "text") == ["About", "one"] and pipeline.rows("rejects") == []
    pipeline.source["text_field"] = "title"
    pipeline.ingest()
    assert pipeline.column("raw", "text") == ["About", "First"]


def test_too_many_rejects_fail_the_stage_with_examples(pipeline):
    write_jsonl(pipeline.lake / "a.jsonl", documents(60) + [{"text": 1}] * 40)
    with pytest.raises(UsageError, match=r"(?s)40 of 100 .*not_a_string, such as a.jsonl:61.*max_rejected_share"):
        pipeline.ingest()
    assert not list(pipeline.folder.rglob("*.parquet"))
    pipeline.settings["ingest"] = {"max_rejected_share": 0.4}
    assert counts(pipeline.ingest()) == (100, 60, 40)


def test_large_files_are_split_across_tasks_and_keep_their_row_numbers(pipeline, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4000)
    rows = documents(200)
    write_jsonl(pipeline.lake / "a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), pipeline.lake / "b.parquet", row_group_size=20, compression="none")
    pipeline.ingest()
    assert [(row["origin"], row["text"]) for row in pipeline.rows("raw")] == [
        (f"{name}:{number}", row["text"]) for name in ("a.jsonl", "b.parquet") for number, row in enumerate(rows, 1)
    ]
    assert len(list(pipeline.folder.rglob("docs.parquet"))) >= 6


def test_a_crash_between_the_two_tables_is_repaired_by_the_next_run(pipeline, monkeypatch):
    write_jsonl(pipeline.lake / "a.jsonl", [{"text": "a"}, {"text": ""}])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ledger, "settle_rejects", lambda *_: sys.exit())
        pipeline.ingest()
    assert pipeline.ingest().outputs["new_data"]
    assert (pipeline.column("raw", "origin"), pipeline.column("rejects", "origin")) == (["a.jsonl:1"], ["a.jsonl:2"])


def test_a_run_reads_only_the_files_that_it_pinned(pipeline):
    (pipeline.lake / "a.txt").write_text("a")
    (pipeline.lake / "gone.txt").write_text("gone")
    pinned = pipeline.context("ingest_lake").pinned
    (pipeline.lake / "later.txt").write_text("later")
    (pipeline.lake / "gone.txt").unlink()
    pipeline.stage("ingest_lake", pinned=pinned)
    assert pipeline.column("raw", "text") == ["a"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"path": "lake/*.txt"}, ["a.txt"]),
        ({"path": "lake/**/*.txt"}, ["a.txt", "x/b.txt", "x/y/c.txt"]),
        ({"path": "lake/**.txt"}, ["a.txt", "x/b.txt", "x/y/c.txt"]),
        ({"path": "lake/**/[!a-b].txt"}, ["x/y/c.txt"]),
        ({"path": "lake/**/[^a].txt"}, ["a.txt"]),
        ({"path": "lake", "exclude": ["@(a|b).txt", "{a,b}.txt", "!a.txt", "y/"]}, ["a.txt", "x/b.txt", "x/d.csv"]),
        ({"path": "lake/[w-y]"}, ["x/b.txt", "x/d.csv", "x/y/c.txt"]),
        ({"path": "lake/x/b.txt"}, ["b.txt"]),
        ({"path": "lake", "exclude": ["*.csv", "x/y"]}, ["a.txt", "x/b.txt"]),
        ({"path": "lake/part-?", "format": "jsonl"}, ["part-0"]),
    ],
)
def test_globs_choose_files(pipeline, settings, expected):
    (pipeline.lake / "x" / "y").mkdir(parents=True)
    for name in ("a.txt", "x/b.txt", "x/y/c.txt", "x/d.csv", "part-0"):
        (pipeline.lake / name).touch()
    pipeline.source.update(settings)
    home = pipeline.home
    assert sorted(map(decoded, list_files(home, home.config.sources[0]).files)) == expected


def test_a_home_inside_the_lake_is_not_read_as_data(pipeline):
    pipeline.settings["home"] = "lake/home"
    (pipeline.lake / "a.txt").write_text("a")
    assert list(pipeline.context("ingest_lake").pinned["docs"].files) == ["a.txt"]


def test_a_missing_or_empty_lake_is_refused(pipeline):
    with pytest.raises(UsageError, match="holds no files"):
        pipeline.ingest()
    (pipeline.lake / "part-0").write_text("{}")
    with pytest.raises(UsageError, match=r"found: part-0.*sources\[0\].format"):
        health_checks(pipeline.home)["source docs"]()
    pipeline.source["path"] = "elsewhere"
    with pytest.raises(UsageError, match="elsewhere does not exist"):
        pipeline.ingest()


def test_an_iceberg_table_is_followed_through_appends_deletes_and_renames(tmp_path):
    uri = f"sqlite:///{tmp_path}/theirs.db"
    catalog = SqlCatalog("theirs", uri=uri, warehouse=f"file://{tmp_path}/theirs")
    catalog.create_namespace("web")
    rows = pa.Table.from_pylist(documents(3))
    table = catalog.create_table("web.pages", rows.schema)
    table.append(rows)
    source = {"name": "web", "iceberg": {"table": "web.pages", "catalog": {"uri": uri}, "catalog_name": "theirs"}}
    pipeline = Pipeline(tmp_path, sources=[source])
    assert counts(pipeline.ingest()) == (3, 3, 0)
    table.append(pa.Table.from_pylist(documents(1, 3)))
    assert counts(pipeline.ingest()) == (1, 1, 0)
    table.delete("id = 'd1'")
    table.update_schema().rename_column("text", "body").commit()
    source["text_field"] = "body"
    pipeline.ingest()
    assert sorted(pipeline.column("raw", "key")) == ["d0", "d2", "d3"]
    source["iceberg"]["table"] = "web.other"
    with pytest.raises(UsageError, match=r"no table web\.other"):
        pipeline.ingest()


def test_a_delta_tables_files_are_read_by_executors(tmp_path):
    pipeline = Pipeline(tmp_path, sources=[{"name": "docs", "path": "lake", "metadata": ["year"]}])
    rows, vectors = [row | {"year": 2024} for row in documents(3)], {"delta.enableDeletionVectors": "true"}
    delta.append(pipeline.lake, rows, partition_by=["year"], configuration=vectors)
    delta.delete_by_vector(pipeline.lake, delta.actions(pipeline.lake, "add")[0], [1])
    assert counts(pipeline.ingest()) == (2, 2, 0)
    assert [(row["key"], row["metadata"]["year"]) for row in pipeline.rows("raw")] == [("d0", 2024), ("d2", 2024)]


def test_a_failure_in_an_executor_comes_back_as_one_line(pipeline):
    with pytest.raises(LakemillError, match=r"^Reading failed: \[Errno 21\] Is a directory: .*lake'$"):
        jobs.run_each(pipeline.home.config.spark, "Reading", open, [str(pipeline.lake)])


def test_local_spark_listens_only_on_loopback(pipeline):
    assert jobs.run_each(pipeline.home.config.spark, "Negating", abs, [-1, -2]) == [1, 2]
    assert addresses_served() == {"127.0.0.1"}


def test_an_old_java_is_passed_over_and_its_absence_names_a_command(tmp_path, monkeypatch):
    def install(home, version):
        (home / "bin").mkdir(parents=True)
        (home / "bin" / "java").touch(0o755)
        (home / "release").write_text(f'JAVA_VERSION="{version}"\n')

    install(tmp_path / "old", "1.8.0_292")
    monkeypatch.setenv("JAVA_HOME", str(tmp_path / "old"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(UsageError, match=r"old is Java 8\. Install it with: micromamba create"):
        find_java()
    install(tmp_path / "jdk" / "lib" / "jvm", "21.0.1")
    assert find_java().version == 21
