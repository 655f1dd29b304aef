"""Filters, MinHash, decontamination and redaction on Arrow batches, against plain Python. No Spark."""

import base64
import gzip
import inspect
import json
import random
import re
import textwrap
import unicodedata
from collections import Counter
from itertools import pairwise

import networkx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakemill.config.curation import Curate, Gopher
from lakemill.errors import UsageError
from lakemill_etl.curation.annotators import gopher
from lakemill_etl.curation.annotators.custom import CustomFilter
from lakemill_etl.curation.annotators.evaluation_files import evaluation_items
from lakemill_etl.curation.annotators.examining import Examiner
from lakemill_etl.curation.annotators.overlap import Overlap
from lakemill_etl.curation.dedup import components
from lakemill_etl.curation.dedup.similarity import band_keys, near_duplicates_of
from lakemill_etl.curation.redaction import redact
from lakemill_etl.curation.text.characters import Texts
from support.etl import Pipeline, stage
from support.pipelines import paragraphs

PROSE = {
    "en": "The river rose all night, and by morning the lower fields were under water as far as the old mill.",
    "de": "Der Fluss stieg die ganze Nacht, und am Morgen standen die unteren Felder bis zur Mühle unter Wasser.",
    "ru": "Река поднималась всю ночь, и к утру нижние поля оказались под водой до самой старой мельницы.",
    "ar": "ارتفع النهر طوال الليل، وبحلول الصباح كانت الحقول المنخفضة تحت الماء حتى الطاحونة القديمة.",
    "hi": "नदी रात भर चढ़ती रही, और सुबह तक निचले खेत पुरानी चक्की तक पानी में डूब गए थे।",
    "zh": "河水涨了一整夜，到了早上，低处的田地一直到老磨坊都被水淹没了。",
    "ja": "川は一晩中増水し、朝には古い水車小屋のあたりまで低い畑が水につかっていました。",
    "ko": "강물이 밤새 불어나 아침에는 낮은 밭들이 오래된 방앗간까지 물에 잠겼다.",
    "th": "แม่น้ำสูงขึ้นตลอดทั้งคืน และเมื่อถึงตอนเช้าทุ่งนาด้านล่างก็จมอยู่ใต้น้ำไปจนถึงโรงสีเก่า",
}
QUESTION = "Which well-known astronomer's careful records, kept for twenty years, let Kepler find the laws of motion?"


def verdicts(texts, overlap=None, **settings):
    return Examiner(Curate(**settings), overlap=overlap).examine(pa.array(texts))["verdict"].to_pylist()


def test_the_default_filter_keeps_prose_in_any_script_and_code_and_technical_text():
    draw, code = random.Random(0), inspect.getsource(textwrap)
    table = "\n".join(f"+{'-' * 30}+{'-' * 30}+\n| {name:<28} | {n:<28} |" for n, name in enumerate(PROSE))
    numbers = "\n".join(",".join(f"{draw.random():.4f}" for _ in range(8)) for _ in range(50))
    logs = "\n".join(f"2024-01-{n:02} INFO worker finished job {draw.getrandbits(32):x} in {n} ms" for n in range(30))
    maths = r"$\sum_{i=1}^{n} x_i^2 \le \left(\sum_i |x_i|\right)^2$"
    texts = [*PROSE.values(), *paragraphs(), code, "".join(code.split()), table, numbers, logs, maths, "Yes.", "42"]
    assert verdicts(texts) == [None] * len(texts)


def test_the_default_filter_names_each_kind_of_junk():
    noise = random.Random(0).randbytes(900)
    junk = {
        "garbled": [noise.decode(errors="replace"), "ok\x00\x01\x02\x03"],
        "symbols_only": ["!!! ??? ### ***", "-" * 80],
        "encoded_data": [base64.encodebytes(noise).decode(), noise.hex()],
        "repetitive": ["buy now " * 100, "a" * 500, "点击这里" * 100, "Click here to subscribe today.\n" * 30],
    }
    assert {reason: set(verdicts(texts)) for reason, texts in junk.items()} == {reason: {reason} for reason in junk}


def plain_gopher(text):
    words, lines = text.split(), text.splitlines()
    real, count = [word for word in words if any(map(str.isalnum, word))], max(len(words), 1)
    found = {
        "min_words": len(real),
        "max_word_length": sum(map(len, real)) / max(len(real), 1),
        "max_hash_ratio": text.count("#") / count,
        "max_ellipsis_ratio": (text.count("...") + text.count("…")) / count,
        "max_bullet_lines": sum(line.strip().startswith(("-", "•")) for line in lines) / len(lines),
        "max_ellipsis_lines": sum(line.strip().endswith(("...", "…")) for line in lines) / len(lines),
        "min_alphabetic_words": sum(any(map(str.isalpha, word)) for word in words) / count,
        "min_stop_words": len(set(words) & set(Gopher().stop_words)),
    }
    for name, pieces in (("paragraph", re.split("\n\n+", text.strip())), ("line", re.split("\n+", text))):
        extra = Counter(pieces) - Counter(set(pieces))
        found[f"max_duplicate_{name}s"] = extra.total() / len(pieces)
        found[f"max_duplicate_{name}_characters"] = len("".join(extra.elements())) / len(text)
    for n in range(2, 11):
        grams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
        if n <= 4:
            top = [len(" ".join(gram)) * copies for gram, copies in Counter(grams).most_common(1)]
            found[f"max_top_{n}gram"] = sum(top) / len(text)
        else:
            seen, repeated, resume = set(), 0, 0
            for start, gram in enumerate(grams):
                if start >= resume and gram in seen:
                    repeated, resume = repeated + len("".join(gram)), start + n
                elif start >= resume:
                    seen.add(gram)
            found[f"max_duplicate_{n}gram"] = repeated / len(text)
    return found


PIECES = [
    "the ",
    "of ",
    "one two the end of it ",
    "日本",
    "7 ",
    "\n",
    "\n\n",
    "\r\n",
    "\u2028",
    "\xa0",
    *"#.…-•😀",
    "...",
]


@settings(max_examples=150)
@given(st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=40).map("".join), min_size=1, max_size=4))
def test_gophers_measures_are_those_of_plain_python(texts):
    ours = gopher.measures(Texts.of(pa.array(["before", *texts])[1:]), Gopher())
    for index, text in enumerate(texts):
        expected = plain_gopher(text)
        assert {name: ours[name][index] for name in expected} == pytest.approx(expected)


def test_each_gopher_limit_can_be_moved_or_turned_off():
    texts = [PROSE["en"], PROSE["de"]]
    assert verdicts(texts, filters="gopher") == ["gopher_min_words"] * 2
    relaxed = {"min_words": 10, "max_top_3gram": None, "max_top_4gram": None}
    assert verdicts(texts, filters="gopher", gopher=relaxed) == [None, "gopher_min_stop_words"]
    german = relaxed | {"stop_words": ["und", "die"]}
    assert verdicts(texts, filters="gopher", gopher=german) == ["gopher_min_stop_words", None]
    assert set(gopher.measures(Texts.of(pa.array(texts)), Gopher())) == set(Gopher.model_fields) - {"stop_words"}


def test_the_language_filter_keeps_the_named_languages_and_what_it_cannot_tell(tmp_path):
    found = verdicts([f"{text}\x07" for text in PROSE.values()] + ["12 + 30"], languages=["de", "zh"])
    assert [name for name, verdict in zip([*PROSE, "none"], found, strict=True) if not verdict] == ["de", "zh", "none"]
    with pytest.raises(UsageError, match=r'"english".*en, eo'):
        stage("curate").pin(Pipeline(tmp_path, curate={"languages": [False, "english"]}).home)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def other(texts): ...", "Cannot load .*no attribute 'keep'"),
        ("def keep(texts): return texts.startswith('a')", r"failed at .*rules.py:1 with AttributeError"),
        ("def keep(texts): return True", "returned 1 values"),
        ("def keep(texts): return [1, 0]", "of type int"),
    ],
)
def test_a_faulty_custom_filter_is_explained(tmp_path, body, message):
    (tmp_path / "rules.py").write_text(body)
    with pytest.raises(UsageError, match=message):
        CustomFilter.load(f"{tmp_path}/rules.py:keep").drops(pa.array(["a", "b"]))


def planted(units, glue, low, high, count=600):
    """Pairs of texts whose sets of 5-grams have a Jaccard similarity in this range."""
    draw, pairs = random.Random(1), []
    while len(pairs) < count:
        first = draw.choices(units, k=300)
        second = list(first)
        for place in draw.sample(range(300), round(300 * (1 - (2 / (1 + 2 / (low + high))) ** 0.2))):
            second[place] = draw.choice(units)
        one, other = ({tuple(text[start : start + 5]) for start in range(296)} for text in (first, second))
        if low <= len(one & other) / len(one | other) < high:
            pairs.append((glue.join(first), glue.join(second)))
    return pairs


@pytest.mark.parametrize(
    ("units", "glue"), [([f"w{n}" for n in range(5000)], " "), ([chr(0x4E00 + n) for n in range(3000)], "")]
)
def test_minhash_catches_close_pairs_and_spares_distant_ones_with_or_without_spaces(units, glue):
    def caught(low, high):
        first, second = map(band_keys, zip(*planted(units, glue, low, high), strict=True))
        return (first == second).any(axis=1).mean()

    assert caught(0.9, 0.91) >= 0.98
    assert caught(0.35, 0.4) < 0.005


def test_near_duplicates_ignore_case_and_punctuation_and_need_words():
    genes = ["".join(random.Random(seed).choices("ACGT", k=9000)) for seed in (1, 2)]
    batch = ["  THE RIVER" + PROSE["en"][9:].replace(",", ";\n"), PROSE["de"], "?!", genes[0][:-9] + "A", genes[1]]
    found = near_duplicates_of([PROSE["en"], "...", genes[0]], pa.chunked_array([batch[:2], [], batch[2:]], "string"))
    assert found.tolist() == [True, False, False, True, False]
    assert near_duplicates_of([], batch).tolist() == [False] * 5 and near_duplicates_of(batch, []).shape == (0,)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=1))
def test_components_are_those_of_networkx(edges):
    nodes, lowest = components.lowest_connected(*np.array(edges, np.uint64).T)
    expected = {node: min(group) for group in networkx.connected_components(networkx.Graph(edges)) for node in group}
    assert dict(zip(nodes.tolist(), lowest.tolist(), strict=True)) == expected


def test_contamination_is_found_whatever_the_case_punctuation_or_wrapping():
    short = "Die Straße zur alten Mühle war am Morgen gesperrt"
    overlap = Overlap.of([QUESTION, short, PROSE["zh"], "None of the above"], 13)
    copies = [
        QUESTION.upper(),
        re.sub(r"[^\w ]", "", QUESTION),
        re.sub(r"\W", " ", QUESTION),
        textwrap.fill(QUESTION.replace("'", "’"), 20),
        f"**{short.upper()}**",
        "\n".join(textwrap.wrap(PROSE["zh"].replace("，", ""), 7)),
    ]
    others = [" ".join(QUESTION.split()[3:]).replace("Kepler", "him"), short[4:], PROSE["zh"][:9], "None of the above"]
    found = verdicts([f"Before it. {text} After it." for text in copies + others] + paragraphs(), overlap)
    assert found == ["contaminated"] * len(copies) + [None] * (len(others) + len(paragraphs()))


def test_evaluation_files_give_every_string_whatever_their_format(tmp_path):
    (folder := tmp_path / "evals").mkdir()
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b'{"q": "one", "n": 1}\n{"choices": [{"text": "two"}]}\n'))
    (folder / "b.json").write_text(json.dumps([{"question": "three"}], indent=1), encoding="utf-16")
    (folder / "c.csv").write_text('"fo,ur",five\n')
    (folder / "d.txt").write_text("six\nseven")
    (folder / ".DS_Store").write_bytes(b"\xff")
    pq.write_table(pa.table({"answers": [["eight"]]}), folder / "e.parquet")
    pipeline = Pipeline(tmp_path, curate={"decontaminate": ["evals"]})
    expected = ["one", "two", "three", "fo,ur", "five", "six", "seven", "six\nseven", "eight"]
    assert evaluation_items(pipeline.home) == sorted(expected)

    before = stage("curate").pin(pipeline.home)
    (folder / "d.txt").write_text("nine")
    assert stage("curate").pin(pipeline.home) != before
    (folder / "b.json").write_text('{"q": ')
    with pytest.raises(UsageError, match=r"Cannot read .*b\.json"):
        stage("curate").pin(pipeline.home)
    pipeline.settings["curate"]["decontaminate"] = ["absent.txt"]
    with pytest.raises(UsageError, match=r"absent\.txt, which is no file"):
        stage("curate").pin(pipeline.home)


PRIVATE = {
    "[EMAIL]": ["ada.l+news@mail.example.co.uk", "josé@example.org"],
    "[PHONE]": [
        "(415) 555-0132",
        "415-555-0132",
        "415.555.0132",
        "+1 415 555 0132",
        "+1-415-555-0132",
        "+1 (415) 555-0132",
        "+44 20 7946 0958",
        "+442079460958",
        "+33 1 99 00 12 34",
        "020 7946 0958",
        "06 39 98 12 34",
        "06.39.98.12.34",
        "+33\xa01\xa099\xa000\xa012\xa034",
        "+33\u202f6\u202f39\u202f98\u202f12\u202f34",
        "0033 1 99 00 12 34",
        "(202)\xa0555-0143",
        "202 555 0144",
        "202\u2011555\u20110144",
        "1 800 555 0199",
        "030 / 2312 5123",
        "(02) 5550 1234",
        "0491 570 156",
        "044 668 18 00",
        "138 0013 8000",
    ],
    "[IP]": ["203.0.113.7", "2001:db8::8a2e:370:7334", "2001:0db8:0000:0000:0000:8a2e:0370:7334", "fe80::1"],
    "[SECRET]": [
        "AKIA" + "A1" * 8,
        "ghp_" + "a1" * 18,
        "sk-" + "a1" * 24,
        "xoxb-" + "12-" * 8 + "a",
        "hf_" + "a" * 34,
        "\n".join(["-----BEGIN RSA " + "PRIVATE KEY-----", "QUJD" * 16, "QQ==", "-----END RSA PRIVATE KEY-----"]),
    ],
}


@pytest.mark.parametrize("frame", ["{0}", "Use {0}.", "({0}, {0} {0})", "请联系{0}谢谢", "a: {0}\n{0}"])
def test_redaction_replaces_private_values_and_nothing_around_them(frame):
    texts = [frame.format(value) for values in PRIVATE.values() for value in values]
    expected = [frame.format(label) for label, values in PRIVATE.items() for _ in values]
    assert redact(pa.array(texts)).to_pylist() == expected


def test_redaction_spares_what_only_looks_private():
    texts = [
        "On 2024-01-15 at 12:30:45, version 1.2.3 or 10.4.5.6.7 cost 1,234,567.89; see ISBN 978-3-16-148410-0.",
        "x[1::2], std::add, a @ b, @decorator, 300.1.2.3, pi is 3.14159265358, 100 200 3000, +12.5, 1699999999",
        "scikit-learn's task-specific-hyperparameters-are-many, 00:1a:2b:3c:4d:5e, 1990-2000",
        "01-02-2024 10 items, 01.02.2024 11:30, 612 345 678 people, 0.123 0.456 0.789, 2019 2020 2021, 1 234 567 890",
        "01 02 03 04 05 06 07 08 09 10 11 12; 0x0102 0304; 12 345 6789; 00 00 00 00 00; 202 555 01445",
    ]
    assert redact(pa.array(texts)).to_pylist() == texts


def test_pathological_documents_finish():
    """Each would take hours if any rule were quadratic."""
    units = ("a", "a ", "\n", ". ", "a@", "1.", "+1 ", "日", "-----BEGIN " + "PRIVATE KEY-----\n", "eyJ", "f:")
    texts = pa.array([unit * (500_000 // len(unit)) for unit in units])
    assert None not in verdicts(texts, Overlap.of([QUESTION], 13), filters="gopher", languages=["en"])
    assert verdicts(texts).count("repetitive") == len(units) - 2
    assert redact(texts)[:-1].equals(texts[:-1])


def test_short_texts_that_differ_in_a_symbol_are_no_near_duplicates():
    frame = "def combine(first, second, third):\n    total = first {} second\n    return scaled(total, third, by=units)"
    texts = [f"I write C{each}" for each in ("", "++", "#")] + [
        frame.format(each) for each in ("+", "*", "-", "**", "//")
    ]
    texts += ["x != y", "x = y", "x == y", "x <= y", "-5 degrees", "5 degrees", "1.5 m", "1,5 m", "a[i]", "a(i)"]
    texts += ["C++ and C", "C and C++", "It costs $5", "It costs €5", "Good 👍", "Good 👎", "a + b * c", "a * b + c"]
    assert len(np.unique(band_keys(texts))) == 16 * len(texts)
    variants = ["“Well-known, I write C++!”", "well known:  i write c++...", "Well known - no, wait"]
    assert near_duplicates_of(["Well known. I write C++"], variants).tolist() == [True, True, False]


@pytest.mark.parametrize("form", ["NFD", "NFKC", "NFKD"])
def test_duplicates_and_contamination_are_found_in_any_unicode_form(form):
    vietnamese = "Thành phố nào nằm ở cửa con sông dài nhất miền Trung và nổi tiếng với những cây cầu đẹp?"
    texts = [*PROSE.values(), vietnamese, "The ﬁrst ﬂoor of the oﬃce in ﾄｳｷｮｳ has a café and ２０ desks, ガラス too."]
    copies = [unicodedata.normalize(form, text) for text in texts]
    assert (band_keys(texts) == band_keys(copies)).all()
    for items, documents in ((texts, copies), (copies, texts)):
        assert set(verdicts([f"Quiz. {text}" for text in documents], Overlap.of(items, 8))) == {"contaminated"}


@given(
    st.lists(
        st.lists(st.sampled_from([*"ae ﬁ²ｶﾞ\u0301\u0323é한\u1112\u1161\u11ab", "x" * 40]), max_size=12).map("".join)
    )
)
def test_normalizing_by_stretches_gives_what_python_gives_for_each_whole_text(texts):
    normal = Texts.of(pa.array(texts, pa.string())).normalized()
    found = ["".join(map(chr, normal.points[start:end])) for start, end in pairwise(normal.offsets)]
    assert found == [unicodedata.normalize("NFKC", text) for text in texts]
