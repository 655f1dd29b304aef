"""FineWeb's rules against plain Python, and the URL blocklist."""

import gzip
import re
import unicodedata

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakemill.errors import UsageError
from lakemill_etl.curation.annotators import fineweb
from lakemill_etl.curation.cuts import apply_cuts
from support.curation import kept, prose, reasons, write_texts
from support.etl import Pipeline, stage, write_jsonl
from support.sparkless import sparkless

PAGE = "\n\n".join(f"Sentence {n} tells of the river, which rose all night." for n in range(6))


@pytest.fixture
def pipeline(tmp_path):
    with sparkless():
        yield Pipeline(tmp_path)


def plain_fineweb(text):
    read = [line.strip() for line in text.split("\n") if len(line.split()) >= 3 and max(map(len, line.split())) <= 1000]
    read = [re.sub(r"\[\d*\]|\[edit\]", "", line) for line in read]
    unscripted = [line for line in read if "javascript" not in line.lower()]
    lines = [line for line in unscripted if "privacy policy" not in line.lower()]
    count, repeated = max(len(lines), 1), [line for n, line in enumerate(lines) if line in lines[:n]]
    return "\n".join(lines), {
        "max_lorem_ipsum": sum("lorem ipsum" in line.lower() for line in read),
        "max_curly_brackets": sum("{" in line for line in unscripted),
        "min_sentences": sum(len(re.findall(r"[.?] +\S", line)) + 1 for line in lines),
        "min_punctuated_lines": sum(line.endswith((".", "?")) for line in lines) / count,
        "max_short_lines": sum(len(line) <= 30 for line in lines) / count,
        "max_duplicate_line_characters": len("".join(repeated)) / max(len("".join(lines)), 1),
        "max_newline_ratio": max(len(lines) - 1, 0) / max(len(" ".join(lines).split()), 1),
    }


PIECES = ["one two three", " é ", ". ", "?", "\n", "\n\n", "\r\n", "{", "[1]", "[edit]", "x" * 1001]
PIECES += ["JavaScript", "Lorem Ipsum", "privacy policy", "one two three.\n"]


@settings(max_examples=150)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), min_size=1, max_size=3))
def test_finewebs_measures_and_cuts_are_those_of_plain_python(texts):
    ours = fineweb.measures(batch := pa.array(["before", *texts])[1:])
    for index, left in enumerate(apply_cuts(batch, ours["cuts"]).to_pylist()):
        lines, expected = plain_fineweb(texts[index])
        assert {name: ours[name][index] for name in expected} == pytest.approx(expected)
        assert left.split() == lines.split()


def test_fineweb_removes_lines_names_its_rules_and_has_limits_that_move(pipeline):
    texts = {
        "clean": PAGE,
        "noisy": f"Menu\n{prose(0)}[3] It ends.\nPlease enable JavaScript here.\n\n{PAGE.replace('river', 'tide')}",
        "code": f"{PAGE}\nint main() {{ return 0; }}",
        "brief": "It has one sentence only.",
    }
    write_texts(pipeline.lake / "a.jsonl", texts)
    pipeline.settings["curate"] = {"filters": "fineweb", "dedup": "exact"}
    pipeline.run("curate")
    assert kept(pipeline) == {"clean": PAGE, "noisy": f"{prose(0)} It ends.\n\n{PAGE.replace('river', 'tide')}"}
    assert reasons(pipeline) == {"code": "fineweb_max_curly_brackets", "brief": "fineweb_min_sentences"}
    pipeline.settings["curate"]["fineweb"] = {"max_curly_brackets": None, "min_sentences": 1, "max_short_lines": 1}
    assert pipeline.run("curate").outputs["dropped"] == {}


def test_exact_duplicates_are_found_in_any_unicode_form(pipeline):
    texts = {f"{n} {form}": unicodedata.normalize(form, f"Café {n}") for n in (0, 1) for form in ("NFD", "NFC")}
    write_texts(pipeline.lake / "a.jsonl", texts | {"2 NFD": unicodedata.normalize("NFD", "Café 2"), "plain": "Cafe 0"})
    pipeline.settings["curate"] = {"dedup": "exact"}
    pipeline.run("curate")
    assert reasons(pipeline) == {"0 NFC": "exact_duplicate", "1 NFC": "exact_duplicate"}


def test_the_blocklist_covers_subdomains_and_paths_and_says_what_it_could_not_check(pipeline):
    blocked = [
        "https://spam.example/",
        "HTTP://user@WWW.Spam.Example.:8080/a?b",
        "spam.example/x",
        "http://ads.example",
    ]
    blocked += ["https://news.example/paid/1", "https://xn--bcher-kva.example", "https://x.wild.example/"]
    blocked += ["https://shop.example/item?id=7", "http://[2001:db8::1]/"]
    allowed = ["https://notspam.example/", "https://spam.example.org/", "https://good.example/?to=https://spam.example"]
    allowed += ["https://news.example/paidless", "https://shop.example/item?id=8", "http://[broken", None, 7]
    rows = [{"id": str(url), "text": prose(n), "link": url} for n, url in enumerate(blocked + allowed)]
    write_jsonl(pipeline.lake / "a.jsonl", rows)
    listed = "\ufeff# A list\r\n\r\nspam.example  # why\r\n0.0.0.0 ads.example\r\n*.wild.example\r\nbücher.example"
    (pipeline.folder / "list.txt.gz").write_bytes(gzip.compress(listed.encode()))
    urls = ["https://news.example/paid/", "shop.example/item?id=7", "[2001:db8::1]"]
    pipeline.settings["curate"] = {"blocklist": {"field": "link", "files": ["list.txt.gz"], "urls": urls}}
    with pytest.raises(UsageError, match=r"no source keeps link. Add metadata: \[link\]"):
        pipeline.run("curate")

    pipeline.source["metadata"] = ["link"]
    pipeline.settings["sources"].append(
        {"name": "notes", "path": str(write_texts(pipeline.folder / "n.jsonl", ["A note."]))}
    )
    assert 'could not check 3 documents of source "docs"' in pipeline.run("curate").outputs["warnings"][0]
    assert reasons(pipeline) == dict.fromkeys(blocked, "blocked_url")
    assert 'cannot check source "notes"' in stage("curate").pin(pipeline.home).warnings[0]

    (pipeline.folder / "list.txt.gz").write_bytes(gzip.compress(b"spam.example\nspam.example,12\n"))
    with pytest.raises(UsageError, match=r"list.txt.gz:2 is no domain or address"):
        pipeline.run("curate")
