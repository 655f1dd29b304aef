"""Files as people save them give the same documents, and damage costs only the rows that it touches."""

import bz2
import csv
import datetime
import gzip
import hashlib
import io
import json
import lzma
import tracemalloc
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from lakemill.errors import UsageError
from lakemill.storage import locate
from lakemill_etl.ingestion import pieces
from lakemill_etl.readers import json_rows, json_values, read_file
from lakemill_etl.readers.fields import from_record
from lakemill_etl.readers.rows import BadFile, ParsedDocument, ReadOptions
from lakemill_etl.report.inspection import preview
from support.files import fates, previewed
from support.processes import lakemill

TEXTS = ["Café “au lait”, s’il vous plaît", 'He said "no"; twice', "two\nlines", "naïve €5", "007"]
RECORDS = [{"id": f"k{n}", "text": text} for n, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CODECS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


def as_csv(rows, **dialect):
    output = io.StringIO()
    csv.writer(output, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return output.getvalue()


def as_parquet(table, **options):
    output = io.BytesIO()
    pq.write_table(pa.table(table), output, **options)
    return output.getvalue()


TABLE = [["id", "text"], *([record["id"], record["text"]] for record in RECORDS)]
CSV = as_csv(TABLE)


@pytest.fixture
def read(tmp_path):
    return partial(previewed, tmp_path)


SAVED = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": as_csv(TABLE, lineterminator="\r\n"),
    "cr.csv": as_csv(TABLE, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16be-no-mark.csv": CSV.encode("utf-16-be"),
    "utf32.csv": CSV.encode("utf-32"),
    "cp1252.csv": CSV.encode("cp1252"),
    "semicolons.csv": as_csv(TABLE, delimiter=";"),
    "tabs.csv": as_csv(TABLE, delimiter="\t"),
    "commas.tsv": CSV,
    "sep-hint.csv": "sep=|\n" + as_csv(TABLE, delimiter="|"),
    "titles.csv": "Text,\nExported 1 May, by the archive\n\n" + CSV,
    "blank-rows.csv": as_csv([[], TABLE[0], ["", ""], *TABLE[1:], [], ["", ""]]),
    "CASE.CSV": as_csv([["ID", " Text "], *TABLE[1:]]),
    "index-column.csv": as_csv([[n or "", *row] for n, row in enumerate(TABLE)]),
    "joined.csv": as_csv([*TABLE[:3], TABLE[0], *TABLE[3:]]),
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "cr.jsonl": JSONL.replace("\n", "\r"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "cp1252.jsonl": JSONL.encode("cp1252"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "case.jsonl": JSONL.replace('"text"', '"Text"').replace('"id"', '"ID"'),
    "no-line-breaks.jsonl": JSONL.replace("\n", ""),
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "indented-objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"count": 5, "data": RECORDS}, indent=1),
    "wrapped-on-one-line.json": json.dumps({"data": RECORDS}),
    "compressed-unsaid.jsonl": gzip.compress(JSONL.encode()),
    "decompressed-unsaid.jsonl.gz": JSONL,
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstandard.compress(JSONL.encode()),
    "data.parquet": as_parquet(pa.Table.from_pylist(RECORDS)),
    "data.parquet.gz": gzip.compress(as_parquet(pa.Table.from_pylist(RECORDS))),
    **{f"utf16.csv.{name}": compress(CSV.encode("utf-16")) for name, compress in CODECS.items()},
    **{f"two-members.jsonl.{n}": c(JSONL.encode()[:70]) + c(JSONL.encode()[70:]) for n, c in CODECS.items()},
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_documents_however_it_was_saved(read, name):
    assert [{"id": row.get("key"), "text": row.get("text")} for row in read(name, SAVED[name])] == RECORDS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_file_is_one_document_whatever_its_encoding_and_line_ends(read, encoding, newline):
    text = "A line\n" * 100 + "and one café\n"
    (row,) = read("a.md", text.replace("\n", newline).encode(encoding))
    assert row == {
        "doc_id": hashlib.sha256(text.encode()).hexdigest()[:32],
        "key": "a.md",
        "origin": "a.md",
        "text": text,
    }


@pytest.mark.parametrize("byte", [b"\xff", b"\xe9", b"\x80"])
@pytest.mark.parametrize("word", ["plain", "café"])
@pytest.mark.parametrize(("name", "head", "line"), [("a.jsonl", [], '{"text": "%s"}'), ("a.csv", [b"n,text"], "1,%s")])
def test_one_undecodable_byte_costs_one_line_of_a_thousand(read, name, head, line, word, byte):
    lines = head + [(line % f"{word} {n}").encode() for n in range(1000)]
    lines[9] = lines[9].replace(word.encode(), word.encode() + byte)
    rows = read(name, b"\n".join(lines))
    assert len(rows) == 1000
    assert [(row["origin"], row["reason"]) for row in rows if "reason" in row] == [(f"{name}:10", "undecodable")]


def test_a_guessed_code_page_is_announced_with_the_setting_that_settles_it(read, caplog):
    content = "text\nDobrý večer\n".encode("cp1250")
    assert fates(read("a.csv", content, encoding="cp1250")) == ["Dobrý večer"] and not caplog.text
    read("a.csv", content)
    assert "a.csv as Windows-1252" in caplog.text and "set --encoding" in caplog.text


def test_a_code_page_is_refused_where_utf8_is_set_and_read_where_it_is_named(read):
    content = "text\nПривет, мир\nДобрый день\n".encode("cp1251")
    assert all("set encoding" in row["detail"] for row in read("a.csv", content, encoding="utf-8"))
    assert fates(read("a.csv", content, encoding="cp1251")) == ["Привет, мир", "Добрый день"]


@pytest.mark.parametrize(
    ("encoding", "name", "text"),
    [
        ("cp1251", "Windows-1251", "Добрый день, как ваши дела?"),
        ("cp932", "Shift_JIS", "表示ソフトの使い方を説明します。"),  # two of its second bytes are backslashes
        ("gbk", "gb18030", "村里的小学今年秋天开学，共有六个班级。"),
        ("cp1252", "Windows-1252", "Þórður á Íslandi"),
        ("cp1252", "Windows-1252", "Price: £5"),
        ("utf-16-le", "utf-16-le", "Ünïcödé"),
    ],
)
def test_a_file_in_another_encoding_is_read_and_the_guess_is_announced(read, caplog, encoding, name, text):
    files = {"a.txt": text, "a.csv": f'id,text\n1,"{text}"\n', "a.jsonl": f'{{"text": "{text}"}}\n'}
    for file, content in files.items():
        assert fates(read(file, content.encode(encoding))) == [text]
        assert f"{file} as {name}, which is a guess. If the text is wrong, set --encoding." in caplog.text


def test_valid_utf8_is_never_misread_even_among_rows_in_another_encoding(read):
    lines = [f"crème brûlée {n}".encode("cp1252") for n in range(9)] + ["café".encode()]
    assert fates(read("a.txt", b"\n".join(lines), format="lines")) == [f"crème brûlée {n}" for n in range(9)] + ["café"]


@pytest.mark.parametrize("text", ["Le café est déjà prêt, dit-elle é", "It’s cut in an emoji 😀", "日本語のテキスト"])
def test_utf8_that_is_cut_inside_a_character_or_damaged_is_not_taken_for_a_code_page(read, text):
    assert fates(read("a.txt", text.encode()[:-1])) == ["undecodable"]
    assert fates(read("b.txt", text.encode() + b" \xe9 and on")) == ["undecodable"]


@pytest.mark.parametrize(
    ("label", "superset", "text"),
    [
        ("gb2312", "gbk", "村里的堃山小学今年秋天开学"),
        ("shift_jis", "cp932", "手順①を実行します"),
        ("euc-kr", "cp949", "똠방각하"),
        ("iso-8859-1", "cp1252", "“€5”"),
    ],
)
def test_a_pages_label_means_what_it_does_to_a_browser(read, caplog, label, superset, text):
    page = f'<meta http-equiv="Content-Type" content="text/html; charset={label}"><p>{text}</p>'
    assert fates(read("a.html", page.encode(superset))) == [text] and not caplog.text


@pytest.mark.parametrize(
    ("element", "fate"),
    [
        ('{"text": "b", "score": NaN}', "b"),
        ('{"text": "raw\ttab"}', "raw\ttab"),
        ('{"text": "half \\ud83d of a pair"}', "undecodable"),
        ('{"text": "b", "more": ' + "[" * 600 + "]" * 600 + "}", "too_deep"),
    ],
    ids=["nan", "control", "surrogate", "deep"],
)
def test_an_arrays_element_that_is_not_strict_json_fares_as_on_a_line(read, element, fate):
    rows = [f'{{"id": {n}.10, "text": "{"a" * 99}"}}' for n in range(1000)]
    elements = [*rows, element, '{"text": "c"}']
    as_array, as_lines = read("a.json", f"[{', '.join(elements)}]"), read("a.json", "\n".join(elements))
    assert as_array == as_lines and fates(as_array)[-2:] == [fate, "c"] and as_array[1]["key"] == "1.10"


@pytest.mark.parametrize("name", [*(f"a.jsonl.{codec}" for codec in CODECS), "a.json", "a.parquet"])
def test_a_file_cut_short_is_incomplete_and_gives_no_documents(read, name):
    records = [{"text": hashlib.sha256(bytes(n)).hexdigest()} for n in range(3000)]
    whole = {"json": json.dumps(records).encode(), "parquet": as_parquet(pa.Table.from_pylist(records))}
    suffix = name.rpartition(".")[2]
    content = whole.get(suffix) or CODECS[suffix]("\n".join(map(json.dumps, records)).encode())
    assert fates(read(name, content[: len(content) * 6 // 10])) == ["incomplete"]


def test_each_unusable_text_has_a_reason_of_its_own(read):
    lines = ['{"text": ""}', '{"text": " \\n"}', '{"text": null}', '{"body": "x"}', '{"text": 5}', '{"text": ["a"]}']
    lines += ["[1]", '{"text": "cut', '{"text": "\\ud83d"}', '{"text": "ok"}']
    assert fates(read("a.jsonl", "\n".join(lines))) == [
        *("empty_text", "empty_text", "null_text", "missing_field", "not_a_string", "not_a_string"),
        *("not_an_object", "malformed", "undecodable", "ok"),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Report\n\nid;body\n1;text\n"),
        ("a.csv", "id,body\n1,text\n2,words\n"),
        ("a.jsonl", '{"id": 1, "body": "x"}'),
        ("a.parquet", as_parquet({"id": [1], "body": ["x"]})),
    ],
)
def test_an_absent_text_field_is_refused_with_the_fields_found(read, name, content):
    with pytest.raises(UsageError, match=r'no field "text" \(found: id, body\).*--text-field'):
        read(name, content)


def test_a_nested_field_is_read_from_json_and_parquet(read):
    records = [{"meta": {"id": 7}, "page": {"body": "hello"}}, {"meta": {"id": 8}, "page": {"body": None}}]
    for name, content in ("a.json", json.dumps(records)), ("a.parquet", as_parquet(pa.Table.from_pylist(records))):
        rows = read(name, content, text_field="page.body", id_field="meta.id")
        assert (fates(rows), rows[0]["key"]) == (["hello", "null_text"], "7")


def test_values_are_never_retyped(read):
    ids = ["1.10", "1e3", "12345678901234567890123"]
    assert [row["key"] for row in read("a.jsonl", "\n".join(f'{{"id": {n}, "text": "x"}}' for n in ids))] == ids
    rows = read("a.csv", "id,text\n007,NA\n1.0,2024-01-02\n,null\n")
    assert [(row["key"], row["text"]) for row in rows] == [("007", "NA"), ("1.0", "2024-01-02"), (None, "null")]
    rows = read("a.parquet", as_parquet({"id": [2**60 + 1, None], "text": ["a", "b"]}))
    assert [row["key"] for row in rows] == [str(2**60 + 1), None]
    assert read("b.parquet", as_parquet({"id": [datetime.date(2024, 1, 2)], "text": ["a"]}))[0]["key"] == "2024-01-02"


def test_parquet_text_may_be_binary_or_a_dictionary_and_unused_columns_are_not_read(read):
    assert fates(read("a.parquet", as_parquet({"text": [b"ok", b"\xff"]}))) == ["ok", "undecodable"]
    assert fates(read("b.parquet", as_parquet({"text": pa.array(["a", "a"]).dictionary_encode()}))) == ["a", "a"]
    assert fates(read("c.parquet", as_parquet({"text": [1, None]}))) == ["not_a_string", "null_text"]
    content = bytearray(as_parquet({"junk": ["y" * 50], "text": ["fine"]}))
    content[4:30] = b"\xff" * 26
    assert fates(read("d.parquet", bytes(content))) == ["fine"]


def test_a_damaged_row_group_costs_only_its_rows(read):
    content = bytearray(as_parquet({"text": list("abcd")}, row_group_size=2))
    content[4:20] = b"\xff" * 16
    assert fates(read("a.parquet", bytes(content))) == ["damaged", "damaged", "c", "d"]


def test_a_broken_csv_row_spares_the_rows_after_it(read):
    rows = read("a.csv", 'id,text\n1,"never closed\n2,two\n3,too,many\n4,"four, really"\n5,"a \\"b\\" c"\n')
    assert fates(rows) == ["malformed", "two", "malformed", "four, really", 'a "b" c']
    assert [row["origin"] for row in rows] == [f"a.csv:{line}" for line in range(2, 7)]


def test_tsv_without_quoting_and_single_columns_keep_their_punctuation(read):
    assert fates(read("a.tsv", 'id\ttext\n1\t"Hi," she said\n2\t5" nail\n')) == ['"Hi," she said', '5" nail']
    assert fates(read("a.csv", 'text\nHello, world; bye\n"quoted, too"\n')) == ["Hello, world; bye", "quoted, too"]


def test_a_broken_element_of_an_array_spares_the_others(read):
    content = '[\n{"text": "a"},\n{"text": oops},\n{\n"text": "no end\n},\n{"text": "d"}\n]'
    assert fates(read("a.json", content)) == ["a", "malformed", "malformed", "d"]


def test_html_gives_its_main_text_in_its_declared_charset(read):
    page = """<html><head><meta charset="windows-1251"><style>p {}</style><script>track()</script></head><body>
    <nav><a href="/">Home</a></nav><main><h1>Заголовок</h1><p>Tom &amp; Jerry.</p></main><footer>Legal</footer>"""
    assert read("a.html", page.encode("cp1251"))[0]["text"].split() == ["Заголовок", "Tom", "&", "Jerry."]


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "%s"}\n{"text": "b"}'),
        ("a.json", '[{"text": "a"}, {"text": "%s"}, {"text": "b"}]'),
        ("a.csv", "id,text\n1,a\n2,%s\n3,b"),
    ],
)
def test_a_huge_document_is_rejected_in_bounded_memory(tmp_path, name, template):
    (tmp_path / name).write_text(template % ("x" * 50_000_000))
    tracemalloc.start()
    rows = list(preview(locate(tmp_path / name), ReadOptions(max_document_bytes=1_000_000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fates(rows) == ["a", "too_large", "b"]
    assert "ingest.max_document_megabytes" in rows[1]["detail"]
    assert peak < 25_000_000


@pytest.mark.parametrize("suffix", ["gz", "zst"])
def test_an_archive_that_expands_to_gigabytes_is_rejected_before_its_rows_are_parsed(tmp_path, suffix):
    file = tmp_path / f"a.jsonl.{suffix}"
    file.write_bytes(CODECS[suffix](b'{"text": "a"}\n' * 700_000) * 500)
    with pytest.raises(BadFile, match=r"expands_too_much.*ingest\.max_expansion"):
        for count, _ in enumerate(read_file(locate(file), ReadOptions())):
            assert count < 700_000


def test_deep_nesting_is_rejected_but_brackets_in_text_are_not(read):
    deep = '{"text": "a", "b": ' + "[" * 100_000 + "]" * 100_000 + "}"
    assert fates(read("a.jsonl", deep + '\n{"text": "' + "[" * 900 + '"}')) == ["too_deep", "[" * 900]
    assert fates(read("a.html", "<div>" * 100_000 + "hello")) == ["too_deep"]


texts = st.text(st.characters(codec="utf-8"), max_size=12)


@given(st.lists(texts, min_size=1, max_size=8), st.integers(1, 9), st.sampled_from([None, 1]))
def test_an_array_is_cut_into_its_elements_wherever_the_blocks_end(values, block, indent):
    records = [{"text": value + '\\"],{', "more": [value, {}]} for value in values]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "BUFFER_BYTES", block)
        found = json_values.top_level_values(io.BytesIO(json.dumps(records, indent=indent).encode()), 10_000)
        assert [json.loads(value) for _, value in found] == records


@given(st.lists(st.tuples(texts, st.none() | st.binary(min_size=1, max_size=4)), min_size=1, max_size=20), st.data())
def test_every_line_of_a_damaged_file_is_accepted_or_rejected_however_it_is_split(tmp_path_factory, rows, data):
    lines = [b'{"text": "first"}']
    for text, damage in rows:
        line = json.dumps({"text": text}, ensure_ascii=False).encode()
        at = data.draw(st.integers(1, len(line) - 1))
        lines.append(line if damage is None else line[:at] + damage.replace(b"\n", b"?") + line[at + 1 :])
    path = tmp_path_factory.mktemp("damaged") / "a.jsonl"
    path.write_bytes(data.draw(st.sampled_from([b"", b"\xef\xbb\xbf"])) + b"\n".join(lines))
    whole = list(read_file(locate(path), ReadOptions()))
    assert [row.position for row in whole] == list(range(1, len(lines) + 1))
    for row, (text, damage) in zip(whole[1:], rows, strict=True):
        if damage is None and text.strip():
            assert row.utf8.decode() == text

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_BYTES", data.draw(st.integers(4, 40)))
        patch.setattr(pieces, "run_each", lambda spark, title, function, tasks: map(function, tasks))
        cut = pieces.cut(None, [pieces.LakeFile("a.jsonl", locate(path), path.stat().st_size, ReadOptions())])
        assert len(cut) > 1 or path.stat().st_size <= pieces.PIECE_BYTES
        assert [row for piece in cut for row in piece.rows()] == whole


@given(st.lists(texts, min_size=1, max_size=10), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"]))
def test_every_row_that_the_csv_module_writes_is_read_back(tmp_path_factory, values, delimiter, encoding):
    path = tmp_path_factory.mktemp("generated") / "a.csv"
    content = as_csv([("id", "text"), *enumerate(values)], delimiter=delimiter, lineterminator="\r\n")
    path.write_bytes(content.encode(encoding))
    rows = read_file(locate(path), ReadOptions())
    assert [row.utf8.decode() if isinstance(row, ParsedDocument) else row.reason for row in rows] == [
        value if value.strip() else "empty_text" for value in values
    ]


@given(st.sampled_from(sorted(SAVED)), st.data())
def test_no_damage_makes_a_reader_crash(tmp_path_factory, name, data):
    content = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    start = data.draw(st.integers(0, len(content)))
    path = tmp_path_factory.mktemp("fuzzed") / name
    path.write_bytes(
        content[:start] + data.draw(st.binary(max_size=8)) + content[start + data.draw(st.integers(0, 9)) :]
    )
    try:
        rows = list(read_file(locate(path), ReadOptions()))
    except BadFile as bad:
        rows = [bad.row]
    assert all(row.utf8.decode() if isinstance(row, ParsedDocument) else row.detail.encode() for row in rows)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts


@given(st.dictionaries(st.sampled_from(["text", "id", "ID", "other"]), scalars | st.lists(scalars)), texts)
def test_the_fast_path_for_json_agrees_with_the_careful_one(fields, text):
    for record in (fields, fields | {"text": text}):
        assert_both_paths_agree(json.dumps(record).encode())
        assert_both_paths_agree(json.dumps(record, ensure_ascii=False).encode())


@pytest.mark.parametrize(
    "line",
    [
        b'{"text": "first", "id": "a", "text": "last", "id": "b"}',
        b'{"text": "first", "text": null}',
        b'{"text": "\\u3000\\u00a0\\u001f"}',
        b'{"text": "\\ud83d\\ude00 \\udc00"}',
        b'{"text": "a", "other": "\xff"}',
        b'{"text": "\xed\xa0\x80"}',
        b'{"text": [104, 105]}',
        b'{"text": "a", "id": -0}',
        b'{"text": "a", "id": 1e2}',
        b'{"text": "a"} {"text": "b"}',
        b'{"text": "a", "b": [[[[[1]]]]]}',
    ],
)
def test_the_fast_path_for_json_agrees_on_odd_lines(line):
    assert_both_paths_agree(line)


def assert_both_paths_agree(line):
    options = ReadOptions(max_nesting=4)
    if fast := json_rows.fast_reader(options)(1, line):
        (record,) = json_rows.parse(1, line.decode(), options)
        assert fast == from_record(1, record, options)


def test_preview_prints_json_lines_and_refuses_a_wrong_call(tmp_path):
    (tmp_path / "a.csv").write_text("n,body\n1,héllo\u2028there\n2,\n")
    output = lakemill("data", "preview", tmp_path / "a.csv", "--text-field", "body", "--id-field", "n").stdout
    accepted, rejected = map(json.loads, output.splitlines())
    assert (accepted["key"], accepted["origin"], accepted["text"]) == ("1", "a.csv:2", "héllo\u2028there")
    assert (rejected["origin"], rejected["reason"]) == ("a.csv:3", "empty_text")
    assert "No such file" in lakemill("data", "preview", tmp_path / "b.csv", status=2).stderr
    assert "--encoding should be" in lakemill("data", "preview", "a.csv", "--encoding", "nope", status=2).stderr


def test_preview_takes_the_settings_that_a_source_does(tmp_path):
    (tmp_path / "a.csv").write_text("title,body,license\nOne,'it^'s, here',mit\nTwo,b,gpl\n")
    flags = ["--text-field=title", "--join=body", "--metadata=license", "--quote='", "--escape=^"]
    done = lakemill("data", "preview", tmp_path / "a.csv", *flags, "--where=license = 'mit'")
    (row,) = map(json.loads, done.stdout.splitlines())
    assert (row["text"], row["metadata"]) == ("One\n\nit's, here", {"license": "mit"})
    assert "leaves out 1 of the rows" in done.stderr
    refusal = lakemill("data", "preview", tmp_path / "a.csv", *flags, "--where=licence = 'mit'", status=2).stderr
    assert 'a column "licence" (found: title, body, license)' in refusal
