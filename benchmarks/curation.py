"""Gopher filters, MinHash and GPT-2 tokenizing, from a cold start, against datatrove on the same cores."""

import time
from pathlib import Path

from _curating import Corpus, cold_run, datatrove_speed, json_of, workplace, write_config

PEERS = {"shipped": (5, 20), "whitespace": (16, 3)}  # the sample's megabytes, and the target


def lakemill_speed(title: str, corpus: Corpus, folder: Path, compiled: Path) -> float:
    config, start = write_config(folder, corpus.folder, filters="gopher", dedup="near"), time.perf_counter()
    stages = json_of(cold_run(config), NUMBA_CACHE_DIR=str(compiled))["stages"]
    seconds, kept = time.perf_counter() - start, stages["curate"]["outputs"]["kept"] / len(corpus.texts)
    split = ", ".join(f"{name} {stages[name]['seconds']:.1f}" for name in ("ingest_lake", "curate", "tokenize"))
    print(f"lakemill, {title}: {seconds:.1f} s ({split}), {corpus.megabytes / seconds:.2f} MB/s, keeps {kept:.1%}")
    return corpus.megabytes / seconds


if __name__ == "__main__":
    with workplace(__doc__) as (scratch, corpus):
        first = lakemill_speed("first run after installing", corpus, scratch / "first", scratch / "compiled")
        later = lakemill_speed("any later cold start", corpus, scratch / "later", scratch / "compiled")
        for mode, (megabytes, target) in PEERS.items():
            speed, kept = datatrove_speed(mode, corpus, scratch, megabytes)
            print(
                f"datatrove, {mode}: {speed:.3f} MB/s, keeps {kept:.1%}; lakemill is {later / speed:.1f} times as ",
                end="",
            )
            print(f"fast, or {first / speed:.1f} on its first run (target {target})", flush=True)
