"""Gopher and FineWeb verdicts beside datatrove's, given the same words, and planted pairs of known similarity."""

import os
import random
import re

import pyarrow as pa
from _curating import datatrove, workplace

from lakemill.config.curation import Curate
from lakemill_etl.curation.annotators.examining import Examiner
from lakemill_etl.curation.annotators.fineweb import SENTENCE_BREAK
from lakemill_etl.curation.cuts import apply_cuts
from lakemill_etl.curation.dedup.similarity import band_keys

SAMPLE_MEGABYTES, PAIRS = 12, 4000


def shingles(words: list[str]) -> set[tuple[str, ...]]:
    return set(zip(*(words[start:] for start in range(5)), strict=False))


def planted(texts: list[str], low: float, high: float) -> list[tuple[str, str]]:
    """Documents, each beside a copy with some words replaced, whose 5-grams have a similarity in this range."""
    draw, pairs = random.Random(0), []
    while len(pairs) < PAIRS:
        if len(words := re.findall(r"[^\W_]+", draw.choice(texts).lower())) < 100:
            continue
        similarity, copy = draw.uniform(low, high), list(words)
        for place in draw.sample(range(len(words)), round(len(words) * (1 - (2 / (1 + 1 / similarity)) ** 0.2))):
            copy[place] = f"w{draw.getrandbits(40)}"
        first, second = shingles(words), shingles(copy)
        if low <= len(first & second) / len(first | second) < high:
            pairs.append((" ".join(words), " ".join(copy)))
    return pairs


def compare_fineweb(lake, mode: str) -> None:
    os.environ["SENTENCE_BREAK"] = SENTENCE_BREAK
    theirs = datatrove("fineweb", lake, mode)
    facts = Examiner(Curate(filters="fineweb")).examine(texts := pa.array(list(theirs)))
    kept = zip(apply_cuts(texts, facts["cuts"]).to_pylist(), facts["verdict"].to_pylist(), strict=True)
    pairs = list(zip((None if verdict else text for text, verdict in kept), theirs.values(), strict=True))
    agreed, both = sum(bool(a) == bool(b) for a, b in pairs), [(a, b) for a, b in pairs if a and b]
    print(f"FineWeb, {mode} splitter: {agreed:,} of {len(pairs):,} verdicts agree, {agreed / len(pairs):.2%}; ", end="")
    same = sum("".join(a.split()) == "".join(b.split()) for a, b in both)
    print(f"of the {len(both):,} that both keep, {same:,} have the same text but for white space")


if __name__ == "__main__":
    with workplace(__doc__) as (scratch, corpus):
        theirs = datatrove("verdicts", corpus.sample(scratch / "sample", SAMPLE_MEGABYTES).folder)
        ours = Examiner(Curate(filters="gopher")).examine(pa.array(list(theirs)))["verdict"].is_null().to_pylist()
        agreed = sum(one == other for one, other in zip(ours, theirs.values(), strict=True))
        print(f"Gopher: {agreed:,} of {len(ours):,} verdicts agree, {agreed / len(ours):.2%} (target 99%); ", end="")
        print(f"lakemill keeps {sum(ours):,}, datatrove {sum(theirs.values()):,}")
        for mode in ("whitespace", "shipped"):  # the target is 99%, given the same splitter
            compare_fineweb(scratch / "sample", mode)
        junk = Examiner(Curate(filters="default")).examine(pa.array(corpus.texts, pa.large_string()))["verdict"]
        print(f"filters: default drops {len(junk) - junk.null_count:,} of {len(junk):,} documents")
        for low, high, target in ((0.9, 0.92, "98% or more"), (0.35, 0.4, "under 0.5%")):
            first, second = map(band_keys, zip(*planted(corpus.texts, low, high), strict=True))
            print(f"similarity {low} to {high}: {(first == second).any(axis=1).mean():.2%} caught (target: {target})")
