"""Benchmarks, questions and prompts go through ingestion's readers, whatever their fields are called."""

import gzip
import json
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lakemill.cli import inspect
from lakemill.errors import UsageError
from lakemill.storage import locate
from lakemill_etl.curation.annotators.evaluation_files import evaluation_items
from lakemill_etl.readers.records import read_records
from support.etl import Pipeline
from support.files import pdf, saved, zipped

ROWS = [{"question": "Où, donc?", "choices": ["a", "b"], "gold": 1}, {"question": 'A "b"', "choices": [], "gold": 0}]
TYPED = {
    "a.jsonl.gz": gzip.compress("\n".join(map(json.dumps, ROWS)).encode()),
    "a.json": json.dumps(ROWS, indent=1).encode("utf-16"),
    "a.parquet": saved(partial(pq.write_table, pa.Table.from_pylist(ROWS))),
}
CELLS = {
    "a.csv": 'question,gold\r\n"Où, donc?",1\r\n"A ""b""",0\r\n'.encode("utf-8-sig"),
    "excel.csv": 'question;gold\nOù, donc?;1\n"A ""b""";0\n'.encode("cp1252"),
    "a.tsv": 'question\tgold\nOù, donc?\t1\nA "b"\t0\n'.encode(),
}


@pytest.fixture
def items(tmp_path):
    def of(files, place=""):
        (tmp_path / "benchmark").mkdir(exist_ok=True)
        for name, content in files.items():
            (tmp_path / "benchmark" / name).write_bytes(content)
        return evaluation_items(Pipeline(tmp_path, curate={"decontaminate": [f"benchmark/{place}"]}).home)

    return of


@pytest.mark.parametrize("name", TYPED | CELLS)
def test_a_file_gives_its_records_and_its_strings_however_it_was_saved(tmp_path, items, name):
    strings = items({name: (TYPED | CELLS)[name]})
    records = [record for _, record in read_records(locate(tmp_path / "benchmark" / name))]
    if name in TYPED:
        assert (records, strings) == (ROWS, ['A "b"', "Où, donc?", "a", "b"])
    else:
        assert records == [{"question": row["question"], "gold": str(row["gold"])} for row in ROWS]
        assert strings == ["0", "1", 'A "b"', "Où, donc?", "gold", "question"]


def test_inspect_takes_any_of_them_and_names_a_row_by_its_line(tmp_path):
    (tmp_path / "pairs.csv.gz").write_bytes(gzip.compress("positive;negative;label\nOui;Non;sûr\n".encode("utf-16")))
    (pair,) = inspect._rows(tmp_path / "pairs.csv.gz")
    assert pair.fields == {"positive": "Oui", "negative": "Non", "label": "sûr"}
    assert pair.where.endswith("pairs.csv.gz line 2")


def test_a_bad_record_is_a_reject_in_its_place(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 1.5}\n{oops\n[1]\n')
    (tmp_path / "a.csv").write_text("a\n1,2\n")
    assert [row[:2] for name in ("a.jsonl", "a.csv") for row in read_records(locate(tmp_path / name))] == [
        *((1, {"a": 1.5}), (2, "malformed"), (3, "not_an_object"), (2, "malformed"))
    ]


def test_documents_beside_a_benchmark_count_only_when_named(items):
    files = {"a.txt": b"one\r\n\r\ntwo", "paper.pdf": pdf("A paper"), "a.zip": zipped({"b.txt": "Packed"})}
    assert items(files) == ["", "one", "one\r\n\r\ntwo", "two"]
    assert (items({}, "paper.pdf"), items({}, "a.zip")) == (["A paper"], ["Packed"])


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", b"{oops"), ("a.csv", b"a\n\xff\n"), ("a.parquet", b"PAR1")])
def test_a_benchmark_that_cannot_be_read_whole_is_refused(items, name, content):
    with pytest.raises(UsageError, match=rf"Cannot read .*{name}, of curate.decontaminate"):
        items({name: content})
