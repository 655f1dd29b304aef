"""`where`, and the fields of a record. DuckDB is the reference for what a condition means."""

import json
import math
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakemill.errors import UsageError
from lakemill.storage import locate
from lakemill_etl.readers import read_file
from lakemill_etl.readers.conditions import condition
from lakemill_etl.readers.fields import from_record, from_text
from lakemill_etl.readers.rows import NotMatching, ParsedDocument, ReadOptions

COLUMNS = ("license", "stars", "score", "day", "seen", "public", "odd name")
TABLE = [
    ("mit", 10, 0.1, date(2024, 1, 1), datetime(2024, 1, 1, 0, 0), True, "a_b"),
    ("MIT", 9, 1.5, date(2023, 12, 31), datetime(2023, 12, 31, 23, 59, 59), False, "a%b"),
    ("cc-by", 100, -2.0, date(2024, 2, 29), datetime(2024, 1, 1, 9, 30), True, "axb"),
    ("it's", -1, 10.0, date(1999, 5, 5), datetime(2025, 6, 1, 12, 0), None, "a.b"),
    (None, None, None, None, None, False, None),
    ("gpl", 0, 0.30000000000000004, None, datetime(2024, 1, 2), None, "é\nb"),
]
ROWS = [{"text": f"row {n}"} | dict(zip(COLUMNS, row, strict=True)) for n, row in enumerate(TABLE)]
TESTS = [
    "license = 'mit'",
    "license <> 'mit'",
    "license = 'it''s'",
    "license > 'h'",
    "lower(LICENSE) IN ('mit', 'cc-by')",
    "license NOT IN ('mit', 'gpl')",
    "license NOT IN ('mit', NULL)",
    "license IS NULL",
    "stars IS NOT NULL",
    "coalesce(license, 'none') = 'none'",
    "license ILIKE 'm_t'",
    "license NOT LIKE '%-%'",
    "length(trim(license)) = 3",
    "\"odd name\" LIKE '_%b'",
    "\"odd name\" LIKE 'a.b'",
    "\"odd name\" NOT LIKE 'a!%%' ESCAPE '!'",
    "stars > 9",
    "stars >= '10'",
    "stars IN (9.0, -1)",
    "stars NOT BETWEEN -1 AND 9",
    "stars > score",
    "score <= 0.1",
    "score = 1e1",
    "CAST(score AS INT) = 2",
    "day >= '2024-01-01'",
    "day = DATE '2024-02-29'",
    "seen <= '2024-01-01'",
    "seen > TIMESTAMP '2024-01-01 09:00:00'",
    "seen::DATE = '2024-01-01'",
    "seen > day",
    "public",
    "public = false",
    "public IS NOT TRUE",
]
CONDITIONS = st.recursive(
    st.sampled_from(TESTS),
    lambda inner: (
        st.builds("NOT ({})".format, inner)
        | st.builds("({} {} {})".format, inner, st.sampled_from(["AND", "OR"]), inner)
    ),
    max_leaves=4,
)


def rows_of(file, **options):
    return list(read_file(locate(file), ReadOptions(**options)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """One table in DuckDB, and as DuckDB writes it in three formats."""
    folder, database = tmp_path_factory.mktemp("exported"), duckdb.connect()
    database.register("t", pa.Table.from_pylist(ROWS))
    files = [folder / f"t.{suffix}" for suffix in ("parquet", "jsonl", "csv")]
    for file in files:
        database.execute(f"COPY t TO '{file}'")
    return database, files


def assert_agrees(exported, where):
    database, files = exported
    expected = [text for (text,) in database.execute(f"SELECT text FROM t WHERE {where} ORDER BY text").fetchall()]
    for file in files:
        rows = rows_of(file, where=where)
        assert [row.utf8.decode() for row in rows if not isinstance(row, NotMatching)] == expected, file.name
        assert len(rows) == len(ROWS)


@pytest.mark.parametrize("where", TESTS)
def test_a_condition_chooses_the_rows_that_duckdb_does_in_every_format(exported, where):
    assert_agrees(exported, where)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(CONDITIONS)
def test_combined_conditions_treat_null_as_duckdb_does(exported, where):
    assert_agrees(exported, where)


@pytest.mark.parametrize(
    ("where", "holds"),
    [
        ("Meta.Lang = 'en'", True),
        ("meta['lang'] = 'en' AND `a b` = 7", True),
        ("turns[0].role = 'user' AND turns[-1].role = 'bot'", True),
        ("turns[2].role IS NULL", True),
        ("'x' IN tags AND length(tags) = 2", True),
        ("'z' IN tags", False),
        ("at = '2024-01-01'", True),
        ("at > '2024-01-01T00:30:00Z'", False),
        ("code = '7'", False),
        ("code = 7", True),
        ("score > 3 AND code = 8", False),
        ("TRY_CAST(score AS DOUBLE) IS NULL", True),
        ("nothing > 0 OR nothing <= 0", False),
    ],
)
def test_a_condition_reaches_into_objects_and_lists_and_compares_times_across_zones(where, holds):
    record = {"text": "t", "meta": {"lang": "en"}, "a b": "7", "turns": [{"role": "user"}, {"role": "bot"}]}
    record |= {
        "tags": ["x", "y"],
        "at": "2024-01-01T01:00:00+01:00",
        "code": "007",
        "score": "n/a",
        "nothing": math.nan,
    }
    assert type(from_record(1, record, ReadOptions(where=where))) is (ParsedDocument if holds else NotMatching)


@pytest.mark.parametrize(
    ("where", "value"),
    [("v > 3", "secret"), ("NOT v >= '2024-01-01'", "03/01/2024"), ("v > '2024-01-01'", 1704067200), ("v = 1", [1])],
)
def test_a_value_that_cannot_be_compared_rejects_its_row_without_being_quoted(where, value):
    row = from_record(1, {"text": "t", "v": value}, ReadOptions(where=where))
    assert (row.reason, str(value) in row.detail) == ("not_comparable", False)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("license = ", "not valid SQL"),
        ("license = 'mit", "not valid SQL"),
        ("a = 1; DROP TABLE raw", "one condition"),
        ("'license' = 'mit'", "names no column"),
        ("a IN (SELECT 1)", "not supported"),
        ("day > current_date", "CURRENT_DATE is not supported"),
        ("a = NULL", "IS NULL"),
        ("a + 1 > 2", r"a \+ 1 is not supported"),
        ("license mit", "not supported"),
        ("day > DATE '2024-13-01'", "is no DATE"),
    ],
)
def test_what_is_no_condition_is_refused(where, message):
    with pytest.raises(UsageError, match=message):
        condition(where)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"Title": "T", "body": "B"}, "T\n\nB"),
        ({"title": 1984, "body": b"B"}, "1984\n\nB"),
        ({"title": None, "body": "B"}, "B"),
        ({"title": " ", "body": "B"}, "B"),
        ({"title": "T"}, "T"),
        ({"title": "", "body": None}, "empty_text"),
        ({"title": None, "body": None}, "null_text"),
        ({"title": "T", "body": {"a": 1}}, "not_a_string"),
        ({"title": "T", "body": "\ud800"}, "undecodable"),
        ({"other": "x"}, "missing_field"),
    ],
)
def test_several_text_fields_are_joined_by_a_blank_line(record, expected):
    row = from_record(1, record, ReadOptions(text_field=("title", "body")))
    assert (row.utf8.decode() if isinstance(row, ParsedDocument) else row.reason) == expected


@pytest.mark.parametrize("field", ["turns[1].content", "turns.1.content", "Turns[-1].content"])
def test_a_path_takes_list_positions_in_json_and_in_parquet(tmp_path, field):
    records = [{"id": 5, "turns": [{"content": "q"}, {"content": "a"}]}, {"id": 6, "turns": []}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for file in tmp_path.iterdir():
        found, absent = rows_of(file, text_field=field)
        assert (found.utf8, found.key, absent.reason) == (b"a", "5", "missing_field")


def test_metadata_keeps_its_types_and_changes_neither_key_nor_doc_id(tmp_path):
    columns = {
        "text": ["t"],
        "id": pa.array([datetime(2024, 1, 2)], pa.timestamp("us")),
        "at": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns", "UTC")),
        "price": [Decimal("1.10")],
        "share": pa.array([0.1], pa.float32()),
        "nan": [math.nan],
        "labels": pa.array([[("lang", "en")]], pa.map_(pa.string(), pa.string())),
        "nested": [{"tags": ["é"], "day": date(2024, 1, 2)}],
        "blob": [b"\xff"],
    }
    pq.write_table(pa.table(columns), file := tmp_path / "a.parquet")
    [plain], [row] = rows_of(file), rows_of(file, metadata=(*list(columns)[2:], "labels.lang", "absent"))
    assert row[:4] == plain[:4]
    assert json.loads(row.metadata, parse_float=str) == {
        "at": datetime(2023, 11, 14, 22, 13, 20, 123456, UTC).isoformat(),
        "price": "1.10",
        "share": "0.1",
        "nan": None,
        "labels": {"lang": "en"},
        "nested": {"tags": ["é"], "day": "2024-01-02"},
        "blob": "ff",
        "labels.lang": "en",
        "absent": None,
    }


def test_a_bad_value_in_a_metadata_column_costs_only_its_row(tmp_path):
    bad = pa.array([b"ok", b"\xff", b"ok"]).view(pa.string())
    pq.write_table(pa.table({"text": ["a", "b", "c"], "url": bad}), file := tmp_path / "a.parquet")
    assert [getattr(row, "reason", None) for row in rows_of(file, metadata=("url",))] == [None, "undecodable", None]


def test_a_folders_column_serves_where_and_metadata_unless_the_row_has_its_own():
    options = ReadOptions(metadata=("year",), where="year >= 2024", folder_columns=(("year", "2024"), ("id", "7")))
    row = from_record(1, {"text": "t"}, options)
    assert (row.key, json.loads(row.metadata)) == (None, {"year": "2024"})
    assert from_text(0, "t", {}, options).metadata == row.metadata
    assert isinstance(from_record(1, {"text": "t", "year": 1999}, options), NotMatching)
    assert options.content_id == ReadOptions(metadata=("year",), where="year >= 2024").content_id
