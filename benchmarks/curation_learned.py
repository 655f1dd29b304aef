"""What the quality filter and boilerplate removal cost: the whole chain with and without, and a changed threshold.

Every document gets one of 200 sites' menu and footer, so every one is rewritten. Every run is a cold start.
"""

import json
import random
from pathlib import Path

from _curating import add_copy, measure, workplace, write_config, write_jsonl

SITES, EXAMPLES = 200, 300


def on_a_site(number: int, text: str) -> str:
    site = f"Site {number % SITES}"
    return f"{site} home\nNews\nAbout us\nContact\nSign in\n\n{text}\n\nCopyright 2024 by {site}. All rights reserved."


def chain(folder: Path, lake: Path, min_score: float | None = None) -> Path:
    if min_score is None:
        return write_config(folder, lake)
    examples = {kind: str(lake.parent / f"{kind}.jsonl") for kind in ("good", "bad")}
    return write_config(folder, lake, boilerplate=True, quality=examples | {"min_score": min_score})


def compared(title: str, scratch: Path, lake: Path) -> tuple[float, float, float]:
    plain = measure(f"{title}, without", chain(scratch / f"{title} plain", lake))
    learned = measure(f"{title}, with both", config := chain(scratch / title, lake, 0.01))
    curated = json.loads(config.with_suffix(".json").read_text())["stages"]["curate"]["outputs"]
    print(
        f"  {curated['boilerplate_bytes'] / 1e6:.1f} MB of boilerplate; {learned[0] / plain[0]:.2f} times (target 1.6)"
    )
    return learned


if __name__ == "__main__":
    with workplace(__doc__) as (scratch, corpus):
        lake, examples = scratch / "lake", random.Random(0).sample(corpus.texts, 2 * EXAMPLES)
        # Any two kinds will do. The low threshold keeps most documents, so that dropping them saves no time.
        examples.sort(key=lambda text: text.count("e") / len(text))
        write_jsonl(scratch / "bad.jsonl", examples[: EXAMPLES // 4])
        write_jsonl(scratch / "good.jsonl", examples[EXAMPLES // 4 :])
        add_copy(lake, corpus.texts[:100], 1, files=1, frame=on_a_site)
        measure("compiling", chain(scratch / "compiling", lake, 0.01))
        add_copy(lake, corpus.texts, 1, frame=on_a_site)
        small = compared("the corpus", scratch, lake)
        for stride in range(2, 11):
            add_copy(lake, corpus.texts, stride, frame=on_a_site)
        large = compared("ten times", scratch, lake)
        print(f"the driver's memory: {large[1] / small[1]:.2f} times at ten times the corpus")
        for title, min_score in (("a higher threshold", 0.5), ("a lower one", 0.1)):
            changed = measure(title, chain(scratch / "ten times", lake, min_score))
            print(f"  {changed[0] / large[0]:.0%} of the rebuild (target 30%)")
