"""Web archives, documents, workbooks, Avro and ORC give their text, and a bad one costs only itself."""

import datetime
import gzip
import io
import json
import os
import re
import time
import zipfile
from functools import partial

import docx
import fastavro
import pptx
import psutil
import pyarrow as pa
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from pyarrow import orc

from lakemill import extras
from lakemill.errors import UsageError
from lakemill.storage import locate
from lakemill_etl import readers
from lakemill_etl.readers import pdf_rows, read_file
from lakemill_etl.readers.formats import FORMATS, Format, format_of
from lakemill_etl.readers.rows import ReadOptions
from support.etl import Pipeline
from support.files import fates, pdf, previewed, saved, warc, warc_record, web_page, word, workbook, zipped
from support.wheel import CHECKOUT

RECORDS = [
    {"id": 1, "title": "One", "text": "café", "license": "mit"},
    {"id": 2, "title": "Two", "text": "left out", "license": "gpl"},
    {"id": 3, "title": None, "text": "two\nlines", "license": "mit"},
]
GRID = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]


def avro(records=RECORDS, codec="deflate", text="string"):
    types = {"id": "long", "title": ["null", "string"], "text": text, "license": "string"}
    schema = {"type": "record", "name": "Row", "fields": [{"name": n, "type": kind} for n, kind in types.items()]}
    return saved(lambda output: fastavro.writer(output, schema, records, codec))


TABLES = {
    "a.avro": avro(),
    "snappy.avro": avro(codec="snappy"),
    "zstd.avro": avro(codec="zstandard"),
    "a.orc": saved(partial(orc.write_table, pa.Table.from_pylist(RECORDS))),
    "a.xlsx": workbook(Rows=GRID),
    "a.csv": 'id,title,text,license\n1,One,café,mit\n2,Two,left out,gpl\n3,,"two\nlines",mit\n',
    "a.json": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"title": "Export", "rows": RECORDS}),
    "a.zip": zipped({"a.avro": avro()}),
}
TABLES["a.orc.gz"] = gzip.compress(TABLES["a.orc"])


@pytest.fixture
def read(tmp_path):
    return partial(previewed, tmp_path)


@pytest.mark.parametrize("name", TABLES)
def test_every_table_format_gives_keys_joined_fields_metadata_and_chosen_rows(read, name):
    assert [(row["key"], row["text"]) for row in read(name, TABLES[name])] == [
        (str(r["id"]), r["text"]) for r in RECORDS
    ]
    rows = read(name, TABLES[name], text_field=("title", "text"), metadata=("license",), where="license = 'mit'")
    assert [(row["key"], row["text"], row["metadata"]) for row in rows] == [
        ("1", "One\n\ncafé", {"license": "mit"}),
        ("3", "two\nlines", {"license": "mit"}),
    ]
    with pytest.raises(UsageError, match=r'no field "body" \(found: (id, title, text, license|title, rows)\)'):
        read(name, TABLES[name], text_field="body")


def test_bad_utf8_in_avro_costs_its_row_and_a_cut_file_waits(read):
    content = avro(codec="null")
    assert fates(read("a.avro", content.replace(b"left", b"l\xfft!"))) == ["café", "undecodable", "two\nlines"]
    assert fates(read("a.avro", content[:-30])) == ["incomplete"]


def test_a_web_archive_gives_each_pages_main_text_with_its_url_and_date(read, caplog):
    article = "<nav><a href=/>Home</a></nav><main><p>Привет, мир</p></main><footer>Legal</footer>"
    packed = gzip.compress(b"<p>Packed</p>")
    content = warc(
        warc_record("warcinfo", "", b"software: test", "application/warc-fields"),
        warc_record("request", "http://a/", b"GET / HTTP/1.1\r\n\r\n", "application/http; msgtype=request"),
        web_page("http://a/", article.encode("koi8-r"), "Content-Type: text/html; charset=KOI8-R"),
        web_page("http://a/logo", b"\x89PNG", "Content-Type: image/png"),
        web_page("http://a/gone", b"<p>Not found</p>", status="404 Not Found"),
        web_page("http://a/bad", b"<p>Not packed</p>", "Content-Encoding: gzip"),
        web_page(
            "<http://b/>",
            b"%x\r\n%s\r\n0\r\n\r\n" % (len(packed), packed),
            *("Content-Encoding: gzip", "Transfer-Encoding: chunked"),
            date="2023-01-01T00:00:00Z",
        ),
    )
    rows = read("a.warc.gz", content, metadata=("url", "date"))
    assert [(row["origin"], row.get("key")) for row in rows] == [
        ("a.warc.gz:3", "http://a/"),
        ("a.warc.gz:6", None),
        ("a.warc.gz:7", "http://b/"),
    ]
    assert fates(rows) == ["Привет, мир", "damaged", "Packed"]
    assert rows[0]["metadata"] == {"url": "http://a/", "date": "2024-05-18T01:58:10Z"}
    assert "1 record of neither HTML nor plain text; 1 record whose HTTP status is not 200" in caplog.text
    assert fates(read("a.warc", gzip.decompress(content), where="date < '2024-01-01'")) == ["damaged", "Packed"]


def test_a_wet_file_gives_its_texts_as_they_are(read):
    (row,) = read("a.warc.wet.gz", warc(warc_record("conversion", "http://a/", "a <b> é\n".encode(), "text/plain")))
    assert (row["key"], row["text"]) == ("http://a/", "a <b> é\n")


def test_a_web_archive_that_is_cut_waits_and_a_huge_page_costs_itself(read):
    small, huge = web_page("http://a/", b"<p>Small</p>\n"), web_page("http://b/", b"<p>Huge</p>\n" * 200_000)
    assert fates(read("a.warc", (small + small)[:-12])) == fates(read("a.warc.gz", warc(small)[:-12])) == ["incomplete"]
    bomb = web_page("http://c/", gzip.compress(b"x" * 50_000_000, 1), "Content-Encoding: gzip")
    assert fates(read("a.warc.gz", warc(huge, bomb, small), max_document_bytes=1000)) == ["too_large"] * 2 + ["Small"]


def test_a_pdf_is_one_document_and_its_scanned_pages_are_counted(read, caplog):
    (row,) = read("a.pdf", pdf("First page", None, "Last page"))
    assert (row["key"], row["origin"], row["text"]) == ("a.pdf", "a.pdf", "First page\n\nLast page")
    assert "1 page with images and no text" in caplog.text


def test_a_word_file_gives_paragraphs_tables_and_forms_in_order_with_changes_accepted(read):
    document = docx.Document()
    document.add_heading("Title")
    for cell, text in zip(document.add_table(2, 2)._cells, "abcd", strict=True):
        cell.text = text
    body, w = document.element.body, nsdecls("w")
    changes = "<w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins><w:r><w:t>new</w:t></w:r></w:ins>"
    body.insert(2, parse_xml(f"<w:p {w}>{changes}</w:p>"))
    body.insert(3, parse_xml(f"<w:sdt {w}><w:sdtContent><w:p><w:r><w:t>Form</w:t></w:r></w:p></w:sdtContent></w:sdt>"))
    assert fates(read("a.docx", saved(document.save))) == ["Title\n\na\tb\nc\td\n\nnew\n\nForm"]


def test_a_deck_gives_its_slides_groups_tables_and_notes(read):
    deck = pptx.Presentation()
    first, second = (deck.slides.add_slide(deck.slide_layouts[5]) for _ in range(2))
    first.shapes.title.text = "Plan\vfor May"
    first.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text_frame.text = "Grouped"
    first.notes_slide.notes_text_frame.text = "Speak slowly"
    table = second.shapes.add_table(1, 2, 0, 0, 9, 9).table
    table.cell(0, 0).text, table.cell(0, 1).text = "a", "b"
    assert fates(read("a.pptx", saved(deck.save))) == ["Plan\nfor May\n\nGrouped\n\nSpeak slowly\n\na\tb"]


def test_a_notebook_gives_its_prose_and_code_without_outputs(read):
    code = {"cell_type": "code", "source": ["x = 1\n", "x"], "outputs": [{"text": "OUTPUT"}]}
    cells = [{"cell_type": "markdown", "source": "# Title"}, {"cell_type": "code", "source": []}, code]
    notebook = {"metadata": {"language_info": {"name": "python"}}, "cells": cells}
    assert fates(read("a.ipynb", json.dumps(notebook))) == ["# Title\n\n```python\nx = 1\nx\n```"]


def test_every_sheet_with_the_text_column_is_read_and_the_others_are_named(read, caplog):
    day = datetime.date(2024, 1, 2)
    content = workbook(
        Cover=[["Total", "Mean"], [3, 4]],
        May=[["Export of May"], [], ["", "ID", " Text ", "day"], ["", 7, "first", day], [], ["", "007", 42, day]],
        Empty=[],
        June=[["day", "text"], [None, "second"], [day, ""]],
    )
    rows = read("a.xlsx", content, metadata=("day",))
    assert [(row["origin"], row.get("key"), row.get("metadata")) for row in rows] == [
        ("a.xlsx/May:4", "7", {"day": "2024-01-02"}),
        ("a.xlsx/May:6", None, None),
        ("a.xlsx/June:2", None, {"day": None}),
        ("a.xlsx/June:3", None, None),
    ]
    assert fates(rows) == ["first", "not_a_string", "second", "empty_text"]
    assert 'Cover, which has no field "text" (found: Total, Mean).' in caplog.text


LOCKED_OFFICE_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(1016) + "EncryptedPackage".encode("utf-16-le")
BAD = {
    "scan.pdf": (pdf(None, None), "scanned"),
    "locked.pdf": (pdf("Secret", encrypted=True), "encrypted"),
    "cut.pdf": (pdf("Text")[:60], "damaged"),
    "cut.docx": (word("Text")[:9000], "damaged"),
    "cut.xlsx": (TABLES["a.xlsx"][:2000], "damaged"),
    "other.pptx": (word("Text"), "damaged"),
    "cut.orc": (TABLES["a.orc"][:-20], "damaged"),
    "other.ipynb": ("[1]", "damaged"),
    **{f"locked.{kind}": (LOCKED_OFFICE_FILE, "encrypted") for kind in ("docx", "pptx", "xlsx")},
    **{f"junk.{kind}": (b"junk\n" * 99, "damaged") for kind in ("pdf", "docx", "xls", "orc", "warc", "zip", "ipynb")},
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_document_is_one_reject_with_its_reason(read, name):
    content, reason = BAD[name]
    assert [(row["origin"], row.get("reason")) for row in read(name, content)] == [(name, reason)]


def test_the_limits_on_size_and_expansion_hold_for_documents(read):
    for name, content in (
        ("a.pdf", pdf("x" * 20)),
        ("a.docx", word("x" * 20)),
        ("a.xlsx", workbook(S=[["text"], ["x" * 20]])),
    ):
        assert fates(read(name, content, max_document_bytes=10)) == ["too_large"]
    bomb = io.BytesIO(word("Text"))
    with zipfile.ZipFile(bomb, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/media/padding.xml", bytes(101_000_000))
    for name in ("a.docx", "a.pptx", "a.xlsx"):
        assert fates(read(name, bomb.getvalue())) == ["expands_too_much"]


def test_a_small_workbook_whose_grid_would_fill_the_memory_is_one_reject(read):
    corners = [["text"], *[[]] * 1_000_000, [None] * 16_000 + ["far"]]
    assert fates(read("a.xlsx", workbook(Sheet=corners))) == ["damaged"]


@pytest.mark.parametrize(
    ("fault", "reason", "remedy"),
    [(partial(time.sleep, 99), "too_slow", "ingest.max_parse_seconds"), (os.abort, "damaged", "crashed its parser")],
)
def test_a_parser_that_hangs_or_crashes_costs_only_its_file(read, monkeypatch, fault, reason, remedy):
    monkeypatch.setattr(pdf_rows, "_row", lambda document, file: fault())
    first, second = read("a.zip", zipped({"a.pdf": pdf("Text"), "b.txt": "Next"}), max_parse_seconds=0.5)
    assert (first["origin"], first["reason"], second["text"]) == ("a.zip/a.pdf", reason, "Next")
    assert remedy in first["detail"]


def test_a_slow_consumer_is_not_held_against_the_parser_and_leaves_no_process_behind(tmp_path):
    (tmp_path / "a.avro").write_bytes(avro([RECORDS[0] | {"text": f"row {n}" * 99} for n in range(20_000)]))
    options, before = ReadOptions(max_parse_seconds=1), set(psutil.Process().children())
    finished, abandoned = (read_file(locate(tmp_path / "a.avro"), options) for _ in range(2))
    next(finished), next(abandoned)
    time.sleep(1.2)
    abandoned.close()
    assert len(list(finished)) == 19_999 and set(psutil.Process().children()) <= before


def test_a_missing_extra_is_named(read, monkeypatch, caplog):
    monkeypatch.setitem(extras.EXTRAS, "documents", ("a_module_that_is_not_installed",))
    with pytest.raises(UsageError, match=r'needs the "documents" extra'):
        read("a.pdf", pdf("Text"))
    assert fates(read("a.zip", zipped({"a.pdf": pdf("Text"), "b.txt": "Plain"}))) == ["Plain"]
    assert 'a.pdf, which needs the "documents" extra' in caplog.text


def test_a_named_format_reads_odd_names_and_its_own_suffix_but_no_other_documents():
    assert [format_of(name, "pdf") for name in ("report", "a.PDF", "a.docx", "a.tgz")] == ["pdf", "pdf", None, "tar"]
    assert [format_of(name, "lines") for name in ("a.log.gz", "a.pdf", "a.xlsx")] == ["lines", None, None]
    suffixes = [suffix for each in FORMATS.values() for suffix in each.suffixes.split()]
    assert len(set(suffixes)) == len(suffixes)


def test_the_reader_in_the_docs_needs_only_its_module_and_its_line(read, tmp_path, monkeypatch):
    section = (CHECKOUT / "docs" / "extending.md").read_text().partition("## A reader")[2]
    module, line = re.findall(r"```python\n(.*?)```", section, re.S)[:2]
    (tmp_path / "subtitle_rows.py").write_text(module)
    monkeypatch.setattr(readers, "__path__", [*readers.__path__, str(tmp_path)])
    monkeypatch.setitem(FORMATS, *eval(f"{{{line}}}", {"Format": Format}).popitem())
    subtitles = "1\r\n00:00:01,000 --> 00:00:02,000\r\nÇa va ?\r\n".encode("utf-16")
    assert fates(read("films.zip", zipped({"a.srt.gz": gzip.compress(subtitles)}))) == ["Ça va ?\n"]


def test_spark_ingests_a_lake_of_every_kind_beside_strays_and_says_what_it_left_out(tmp_path):
    pipeline = Pipeline(tmp_path)
    pipeline.lake.mkdir(parents=True, exist_ok=True)
    files = {
        "a.jsonl": b'{"text": "A line"}',
        "b.pdf": pdf("A page"),
        "c.docx": word("A paragraph"),
        "d.warc.gz": warc(web_page("http://a/", b"<p>A site</p>")),
        "e.zip": zipped({"in/f.xlsx": workbook(Rows=[["text"], ["A cell"]]), "in/logo.png": b""}),
        "budget.xlsx": workbook(Costs=[["item", "cost"], *[["paper", 1]] * 99]),
        **{f"scan-{number}.pdf": pdf(None) for number in range(25)},
    }
    for name, content in files.items():
        (pipeline.lake / name).write_bytes(content)
    outputs = pipeline.ingest().outputs
    assert [(row["origin"], row["text"]) for row in pipeline.rows("raw")] == [
        ("a.jsonl:1", "A line"),
        ("b.pdf", "A page"),
        ("c.docx", "A paragraph"),
        ("d.warc.gz:1", "A site"),
        ("e.zip/in/f.xlsx/Rows:2", "A cell"),
    ]
    assert (outputs["reasons"], outputs["skipped_files"]) == (
        {"scanned": 25, "missing_field": 1},
        ["e.zip/in/logo.png"],
    )
