"""Boilerplate removal: what goes, what stays, and that increments equal a rebuild."""

import ast
import inspect
import json
import re
import textwrap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from lakemill.indexed import IndexedDataset
from lakemill.storage.artifacts import Tokenized
from lakemill_etl.curation import job, rawfiles
from lakemill_etl.curation.cuts import apply_cuts, cuts_of
from lakemill_etl.stages import tokenize
from support.curation import annotating, everything, kept, prose, reasons, write_texts
from support.etl import Pipeline
from support.sparkless import sparkless

MENU = "Home\nAbout us\nProducts\nContact\nSign in"
FOOTER = "Copyright 2024 Example Trading Company. All rights reserved."
LICENCE = """Licensed under the Example Licence, Version 2 (the "Licence");
you may not use this file except in compliance with it.

    https://example.org/licence

Software is distributed WITHOUT WARRANTIES OF ANY KIND, express or
implied."""
COUNT = 12


@pytest.fixture
def pipeline(tmp_path):
    with sparkless():
        yield Pipeline(tmp_path, curate={"boilerplate": True}, tokenizer={"vocab_size": 300})


def curated(pipeline, texts):
    write_texts(pipeline.lake / "d.jsonl", texts)
    pipeline.run("curate")
    return [kept(pipeline).get(f"d{number}") for number in range(len(texts))]


@pytest.mark.parametrize(
    ("page", "left"),
    [
        (f"{MENU}\n\n{{0}}\n\n{FOOTER}\n", "{0}"),
        (f"{MENU}\n{{0}}\n{FOOTER}".replace("\n", "\r\n"), "{0}"),
        ("Home | News | Shop | About us | Contact\n{0}", "{0}"),
        ("  • Home\n\n  • World news\n\n  • Sport\n\n  • Weather\n\n{0}", "{0}"),
        (f"{{0}}\n{FOOTER}\n\n    Indented.", "{0}\n\n    Indented."),
        (f"{{0}}\n\n{FOOTER}\n  Next {{1}}", "{0}\n\n  Next {1}"),
        ("{0}\n\nKind regards,\nThe support team\nExample Ltd", "{0}"),
        ("{0}\nTo stop these messages, go to https://example.org/leave?list_id=3", "{0}"),
        ("版权所有，未经许可不得转载本站任何内容。\n{0}", "{0}"),
        ("<|system|> you are a patient helper who answers every question about the handbook briefly\n{0}", "{0}"),
        ("Все права защищены. Перепечатка запрещена.\n{0}", "{0}"),
        (f"Yes.\n{{0}}\nThank you!\n{FOOTER}", "Yes.\n{0}\nThank you!"),
    ],
)
def test_menus_and_footers_go_and_the_rest_keeps_its_shape(pipeline, page, left):
    assert curated(pipeline, [page.format(prose(n), n) for n in range(COUNT)]) == [
        left.format(prose(n), n) for n in range(COUNT)
    ]


SNIPPET = """import numpy as np
from typing import Any, Callable, Iterator, Optional, Sequence

def normalise(values: Sequence[float]) -> np.ndarray:
    # divide every value by the sum of all the values
    if not len(values):
        raise ValueError('there must be at least one value to normalise')
    return np.asarray(values) / np.sum(values)"""


@pytest.mark.parametrize(
    "page",
    [
        "Introduction\n{0}\nSee also\n\nReferences\n{1}",
        "{0}\n" + "=" * 60 + "\n## Frequently asked questions and their answers\n{1}",
        "{0}\n\n| Name of the option | Type | Default value |\n|---|---|---|\n| size | int | {1} |",
        f"{{0}}\n\n{SNIPPET}\n\n{{1}}",
        'Greeting = "Hello to every one of our valued customers"\nConsole.Print(Greeting, "{0}")',
        "{0}\n```\nThis fenced line is the same output on every page.\n```",
        "{0}\n\n$ pip install --upgrade some-long-package-name\nmake install PREFIX=/usr/local/example",
        "apiVersion: apps/v1\nkind: Deployment\nmetadata:\n  labels:\n    app: web\n  name: {0:.40}",
        "FROM python:3.11-slim\nRUN apt-get install a few packages\nCOPY requirements.txt /srv/app/\n# {0}",
        "SELECT customer, total, country FROM orders\nWHERE total IS NOT NULL AND country IS NOT NULL\n-- {0}",
        '{{\n  "schema": "https://example.org/schemas/version-one.json",\n  "text": "{0}"\n}}',
    ],
)
def test_short_lines_structure_and_code_stay(pipeline, page):
    pipeline.settings["curate"]["dedup"] = "exact"
    texts = [page.format(prose(n), n) for n in range(COUNT)]
    assert curated(pipeline, texts) == texts


def test_programs_lose_their_licence_header_and_nothing_else(pipeline):
    pipeline.settings["curate"]["dedup"] = "exact"
    python = [
        f"{inspect.getsource(module)}\nSERIAL_NUMBER_OF_THIS_COPY = {n}\n"
        for n in range(COUNT)
        for module in (ast, textwrap)
    ]
    python = [re.sub(r"\A(#.*\n|\n)*", "", text) for text in python]
    c = [
        f"#include <stdio.h>\n\n/* Print the greeting that every one of these programs prints. */\nint main(void)\n{{\n"
        f'\tprintf("Hello from a program that is like the others\\n");\n\treturn the_status_of_program_{n}();\n}}\n'
        for n in range(COUNT)
    ]
    hashes, stars = (textwrap.indent(LICENCE, mark, lambda _: True) for mark in ("# ", " * "))
    texts = [f"#!/usr/bin/env python3\n{hashes}\n\n{text}" for text in python] + [
        f"/*\n{stars}\n */\n{text}" for text in c
    ]
    dated = [f"/* Copyright {2000 + n} Ada\n{stars} */\n{text}" for n, text in enumerate(c)]
    found = curated(pipeline, texts + dated)
    assert found[: len(texts)] == [f"#!/usr/bin/env python3\n\n{text}" for text in python] + c
    for text, program in zip(found[len(texts) :], c, strict=True):
        assert text.startswith("/* Copyright") and text.endswith(f"*/\n{program}") and "compliance" not in text


@pytest.mark.parametrize("indent", [None, 2])
def test_requests_under_one_long_header_get_a_warning_and_with_boilerplate_all_stay(pipeline, indent):
    tools = [{"name": f"tool_{n}", "description": f"Set entry {n} of a service for the user"} for n in range(80)]
    requests = [f"User: Wake me on day {n} at {n + 3}.\nAssistant: alarm_set(day={n})" for n in range(25)]
    texts = [f"Tools that you may call:\n{json.dumps(tools, indent=indent)}\n{request}" for request in requests]
    assert curated(pipeline, texts) == [f"Tools that you may call:\n{request}" for request in requests]
    assert "removed as boilerplate" in pipeline.outcomes["curate"].outputs["warnings"][0]

    pipeline.settings["curate"] = {}
    write_texts(pipeline.lake / "more.jsonl", [prose(0)] * 1 + [prose(n) for n in range(1, 4)])
    [warning] = pipeline.run("curate").outputs["warnings"]
    assert "loses 24 of its 29 documents as duplicates" in warning and "curate.boilerplate: true" in warning


@pytest.mark.parametrize(("dedup", "reason"), [("near", "near_duplicate"), ("exact", "exact_duplicate")])
def test_an_article_on_many_sites_stays_once_and_a_page_of_menus_alone_goes(pipeline, dedup, reason):
    pipeline.settings["curate"]["dedup"] = dedup
    article, texts = f"A title\n\n{prose(200)}\n\n{prose(201)}", {"menus": f"{MENU}\n{FOOTER} 0"}
    for site in range(COUNT):
        pages = [article] + [prose(site * 10 + n) for n in range(10)]
        texts |= {f"{site}-{n}": f"{MENU}\n{page}\n{FOOTER} {site}" for n, page in enumerate(pages)}
    write_texts(pipeline.lake / "a.jsonl", texts)
    pipeline.run("curate")
    assert kept(pipeline)["0-0"] == article and not any(FOOTER in text for text in kept(pipeline).values())
    dropped = {key: why for key, why in reasons(pipeline).items() if key.endswith(("-0", "menus"))}
    assert dropped == {"menus": "only_boilerplate"} | {f"{site}-0": reason for site in range(1, COUNT)}


def test_copies_of_a_document_count_once_and_each_source_has_its_own_setting(pipeline):
    own = {"eager": {"boilerplate": {"min_documents": 5}}, "off": {"boilerplate": False}, "usual": {}}
    pipeline.settings["sources"] = [{"name": name, "path": name, "curate": each} for name, each in own.items()]
    for number, name in enumerate(own):
        for copy in range(4):
            texts = {f"{name}{n}": f"{prose(10 * number + n)}\n{FOOTER}" for n in range(3)}
            write_texts(pipeline.folder / name / f"{copy}.jsonl", texts)
    pipeline.run("curate")
    assert {key[:-1] for key, text in kept(pipeline).items() if FOOTER in text} == {"off", "usual"}


def test_a_question_that_a_page_header_interrupts_is_still_kept_out(pipeline):
    question = "which careful astronomer kept the records that let Kepler find his three laws of motion"
    (pipeline.folder / "quiz.txt").write_text(question)
    pipeline.settings["curate"]["decontaminate"] = ["quiz.txt"]
    split = question.replace(" that ", f"\n{FOOTER}\nthat ")
    assert curated(pipeline, [f"{prose(n)}\n{FOOTER}" for n in range(COUNT)] + [split])[-1] is None
    assert reasons(pipeline) == {f"d{COUNT}": "contaminated"}


def shard_texts(pipeline):
    result = pipeline.outcomes["tokenize"].read(Tokenized)
    tokenizer = Tokenizer.from_file(result.tokenizer)
    return sorted(tokenizer.decode(ids.tolist()) for shard in result.shards for ids in IndexedDataset(shard.prefix))


def test_an_increment_equals_a_rebuild_down_to_the_tokens_when_a_line_becomes_common_and_rare_again(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(job, "RANGE_BYTES", 10_000)
    monkeypatch.setattr(tokenize, "SHARD_BYTES", 10_000)
    settings = {"curate": {"boilerplate": True, "validation_fraction": 0.3}}
    old = [f"{MENU}\n{prose(n)}" + f"\n{FOOTER}" * (n < 9) for n in range(60)]
    new = [f"{prose(100)}\n{FOOTER}"]
    grown = Pipeline(tmp_path / "grown", tokenizer={"vocab_size": 300}, **settings)
    write_texts(grown.lake / "a.jsonl", old)
    tokenizer = grown.run("tokenize").read(Tokenized).tokenizer
    before, held_out_id = everything(grown), grown.outcomes["curate"].details["held_out_id"]
    assert sum(FOOTER in text for text in shard_texts(grown)) == 9

    def update():
        for name in ("ingest_lake", "curate", "tokenize"):
            grown.stage(name)
        return everything(grown)

    write_texts(grown.lake / "b.jsonl", new)
    after = update()
    assert shard_texts(grown) == sorted(kept(grown).values()) and FOOTER not in str(shard_texts(grown))
    assert grown.outcomes["curate"].details["held_out_id"] != held_out_id

    monkeypatch.setattr(job, "BUCKET_ROWS", 20)
    monkeypatch.setattr(rawfiles, "SCAN_BYTES", 1)
    rebuilt = Pipeline(tmp_path / "rebuilt", tokenizer={"from": tokenizer}, **settings)
    write_texts(rebuilt.lake / "a.jsonl", old)
    write_texts(rebuilt.lake / "b.jsonl", new)
    rebuilt.run("tokenize")
    assert everything(rebuilt) == after

    grown.source["on_delete"] = "drop"
    (grown.lake / "b.jsonl").unlink()
    assert update() == before


def test_the_cache_holds_no_text_and_any_of_its_files_may_be_lost(pipeline):
    texts = [f"{MENU}\n{prose(n)}\n{FOOTER}" for n in range(COUNT)]
    expected = curated(pipeline, texts)
    files = sorted(Path(pipeline.home.cache.uri).rglob("*.parquet"))
    assert len(files) > 4 and not any(word in file.read_bytes() for file in files for word in (b"Copyright", b"About"))
    for file in files:
        file.write_bytes(file.read_bytes()[:-9])
        assert curated(pipeline, texts) == expected
    pipeline.settings["curate"]["boilerplate"] = {"min_documents": COUNT + 1}
    with annotating() as annotators:
        assert curated(pipeline, texts) == texts
    assert annotators == set()


@given(st.lists(st.tuples(st.text("aé \n", max_size=12), st.booleans()), max_size=8), st.booleans())
def test_cuts_remove_their_spans_and_only_white_space_beside_them(pieces, twice):
    edges = np.cumsum([0, *(len(text.encode()) for text, _ in pieces)])
    chosen = np.repeat([number for number, (_, is_cut) in enumerate(pieces) if is_cut], 1 + twice).astype(int)
    whole = "".join(text for text, _ in pieces)
    cuts = cuts_of(3, np.ones(len(chosen), int), edges[chosen], edges[chosen + 1])
    first, left, last = apply_cuts(pa.array([" a\n", whole, "\nb "]), cuts).to_pylist()
    assert (first, last) == (" a\n", "\nb ")
    assert left.split() == "".join(text for text, is_cut in pieces if not is_cut).split()
