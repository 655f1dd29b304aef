"""Four weeks of arriving text, three ways: bits per byte on old and new text against all the tokens trained on.

Each week is a source, of which a share is held out. Half of it is like every other week's, and half comes from a part
of the corpus that no other week favours. All ways use the tuned recipe with `epochs: 1`, and promote every version.
"""

import json
import random
import subprocess
from statistics import mean

from _curating import workplace, write_jsonl
from _recipes import TUNED, changed, lakemill, on_all_cores, run

WEEKS, DOCUMENTS, CHARACTERS, REPLAY = 4, 560, 1200, 0.25
WAYS = {
    "from scratch": {"mode": "scratch"},
    "from before the decay": {"mode": "continue", "replay": REPLAY},
    "from the final weights": {"mode": "continue", "replay": REPLAY, "from_before_decay": False},
}


def write_weeks(corpus, scratch):
    lines = (line for file in sorted(corpus.folder.glob("*.jsonl")) for line in file.read_bytes().splitlines())
    rows = sorted(map(json.loads, lines), key=lambda row: str(row.get("id")))  # ids that are alike share a subject
    texts, rng = [row["text"][:CHARACTERS] for row in rows], random.Random(0)
    general, special = rng.sample(texts[::2], WEEKS * DOCUMENTS // 2), texts[1::2]
    for week in range(WEEKS):
        own = rng.sample(special[week * len(special) // WEEKS : (week + 1) * len(special) // WEEKS], DOCUMENTS // 2)
        write_jsonl(scratch / f"week{week + 1}.jsonl", own + general[week::WEEKS])


def play(scratch, way):
    folder, tokens = scratch / way.replace(" ", "-"), 0
    for week in range(1, WEEKS + 1):
        sources = [{"name": f"week{n}", "path": str(scratch / f"week{n}.jsonl")} for n in range(1, week + 1)]
        settings = {"sources": sources, "curate": {"validation_fraction": 0.1}, "retrain": WAYS[way]}
        stages = run(folder, settings | changed(TUNED, train={"epochs": 1}))
        if refused := stages["promote"]["outputs"]["champion"] != week:
            subprocess.run(lakemill(folder, "models", "promote", week), check=True, capture_output=True)
        tokens += stages["train"]["outputs"]["tokens"]
        *old, new = (stages["evaluate"]["outputs"]["by_source"][source["name"]] for source in sources)
        overall = stages["evaluate"]["outputs"]["bits_per_byte"]
        print(
            f"  {way}, week {week}: {tokens:9,} tokens so far; old text {f'{mean(old):.4f}' if old else 'none'}, "
            f"new {new:.4f}, all {overall:.4f}" + "; the gate refused it" * refused,
            flush=True,
        )
    return overall, tokens


if __name__ == "__main__":
    with workplace(__doc__) as (scratch, corpus):
        write_weeks(corpus, scratch)
        afresh, *others = on_all_cores(lambda _, way: play(scratch, way), WAYS, scratch)
    for way, (score, tokens) in zip(list(WAYS)[1:], others, strict=True):
        change, share = score / afresh[0] - 1, tokens / afresh[1]
        print(f"{way}: {change:+.1%} bits per byte against from scratch, in {share:.0%} of its tokens")
