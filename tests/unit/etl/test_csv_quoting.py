"""CSV is read as its writer quoted it, and rows are never merged without a word."""

import csv
import io
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.files import fates, previewed

SPEECH = [
    "The ferry left at dawn.",
    '"We will be late, the pilot said.',
    "Nobody answered him.",
    "The fog lifted by nine.",
    'So we will be on time after all."',
    '"A whole line in quotes."',
    '"Stop," she said, and he stopped.',
]
NOTES = [
    'The sign said "closed" all week.',
    'She wrote "yes"',
    'First line with a "quoted" word.\nSecond line, same note.',
    'Save it as "C:\\temp\\notes", then quit.',
    "Two lines\nwithout quotes.",
    'He said "no", and left.',
    'Use "" for an empty string.',
    "\\\\server\\share\\",
]


@pytest.fixture
def read(tmp_path):
    return partial(previewed, tmp_path)


def plain(texts, delimiter="\t"):
    return "".join(f"{key}{delimiter}{text}\n" for key, text in [("id", "text"), *enumerate(texts, 1)])


def as_spark_writes(texts, delimiter=","):
    def cell(text):
        escaped = text.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"' if set(text) & {'"', "\n", delimiter} else text

    return plain(map(cell, texts), delimiter)


def standard(texts, delimiter=",", **dialect):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter, **dialect).writerows([("id", "text"), *enumerate(texts, 1)])
    return output.getvalue()


def test_plain_tsv_keeps_its_quotes_and_its_rows(read, caplog):
    assert fates(read("a.tsv", plain(SPEECH), quote="none")) == SPEECH and not caplog.text
    assert fates(read("a.tsv", plain(SPEECH))) == SPEECH
    assert "a.tsv with its quotes as part of the text, which is a guess" in caplog.text and "--quote" in caplog.text


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", "|"), ("a.csv", ";")])
def test_rows_that_could_be_one_quoted_cell_are_rejected_with_the_setting_that_tells(read, name, delimiter):
    content = plain(SPEECH[:5], delimiter)
    rows = read(name, content)
    assert fates(rows) == [SPEECH[0], *["ambiguous"] * 4]
    assert "lines 3 to 6" in rows[1]["detail"] and "set quote to none" in rows[1]["detail"]
    assert fates(read(name, content, quote="none")) == SPEECH[:5]
    merged = list(csv.reader(io.StringIO(content), delimiter=delimiter))[2][1]
    assert fates(read(name, content, quote='"')) == [SPEECH[0], merged]


def test_a_tsv_file_of_one_column_has_its_rows_merged_no_more_than_a_wider_one(read):
    assert fates(read("a.tsv", "\n".join(["text", *SPEECH]))) == SPEECH
    assert fates(read("a.tsv", "\n".join(["text", *SPEECH[:5]]))) == [SPEECH[0], *["ambiguous"] * 4]


def test_a_ragged_row_between_two_quotes_does_not_hide_the_others(read):
    assert fates(read("a.tsv", plain(SPEECH[:5]).replace("3\t", ""))) == [SPEECH[0], *["ambiguous"] * 4]


def test_a_cell_that_looks_like_rows_is_one_cell_where_the_file_shows_that_it_quotes(read):
    table = "Prices\n2\tpears\n3\tplums"
    assert fates(read("a.tsv", standard([table, 'a "b"'], "\t"))) == [table, 'a "b"']
    assert fates(read("a.tsv", standard([table], "\t", quoting=csv.QUOTE_ALL))) == [table]
    assert fates(read("a.csv", standard(["Dear Sir\nHello, world"]))) == ["Dear Sir\nHello, world"]


def test_one_broken_row_does_not_turn_a_quoted_file_into_a_plain_one(read):
    content = standard(['a "b"', 'c "d"'], "\t") + '3\t"Stop," she said\n'
    assert fates(read("a.tsv", content)) == ['a "b"', 'c "d"', '"Stop," she said']


@pytest.mark.parametrize("delimiter", ",\t")
def test_sparks_backslashes_are_escapes_only_inside_quotes(read, caplog, delimiter):
    content = as_spark_writes(NOTES, delimiter)
    assert fates(read("a.csv", content, escape="\\")) == NOTES and not caplog.text
    rows = read("a.csv", content)
    assert fates(rows) == NOTES and [row["origin"] for row in rows[2:4]] == ["a.csv:4", "a.csv:6"]
    assert "with backslashes as escapes" in caplog.text and "--escape" in caplog.text


def test_backslashes_in_a_standard_file_stay(read, caplog):
    texts = ['{"a": "say \\"hi\\""}', "C:\\dir, D:\\", "a\\\\b, c"]
    assert fates(read("a.csv", standard(texts))) == texts and not caplog.text


@pytest.mark.parametrize(
    ("content", "text", "setting", "settled"),
    [
        ('id,text\n1,"C:\\\\dir, too"\n', "C:\\\\dir, too", {"escape": "\\"}, "C:\\dir, too"),
        ('id\ttext\n1\t"Hello."\n', "Hello.", {"quote": "none"}, '"Hello."'),
    ],
)
def test_a_cell_that_two_writers_could_have_left_is_announced(read, caplog, content, text, setting, settled):
    assert fates(read("a.csv", content, **setting)) == [settled] and not caplog.text
    assert fates(read("a.csv", content)) == [text] and f"set --{next(iter(setting))}" in caplog.text


def test_the_end_of_a_rejected_cell_is_not_a_row(read):
    rows = read("a.csv", as_spark_writes(NOTES[2:3]) + "2,Next\n", escape="none")
    assert fates(rows) == ["malformed", "malformed", "Next"] and "set quote or escape" in rows[0]["detail"]


def test_a_databases_unquoted_export_has_escaped_separators_and_line_breaks(read):
    content = 'id\ttext\n1\t"a\\tb\\nc\\\\\n2\td\\\te\\\nf\n'
    assert fates(read("a.tsv", content, quote="none", escape="\\")) == ['"a\tb\nc\\', "d\te\nf"]


def test_a_delimiter_that_is_also_the_quote_is_refused(read):
    assert fates(read("a.csv", standard(["a"]), delimiter=",", quote=",")) == ["ambiguous"]


awkward = st.lists(st.text('ab "\\,\n', min_size=1, max_size=8).filter(str.strip), min_size=1, max_size=6)


@given(awkward)
def test_whatever_a_writer_leaves_is_read_back(tmp_path_factory, texts):
    read, texts = partial(previewed, tmp_path_factory.mktemp("written")), [*texts, 'a "b" c']
    assert fates(read("standard.csv", standard(texts))) == texts
    assert fates(read("spark.csv", as_spark_writes(texts))) == texts
    lines = [text.replace("\n", "n") for text in texts]
    assert fates(read("plain.tsv", plain(lines), quote="none")) == lines
    assert len(read("plain.tsv", plain(lines))) == len(lines)
