"""Ten times the corpus, and then 1% more documents. Every run is a cold start, from ingestion to token shards."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from _curating import cold_run, workplace, write_config, write_jsonl

FILES = 8  # for each copy


def add_copy(lake: Path, texts: list[str], stride: int, files: int = FILES) -> None:
    """The same words in another order, so that one copy is no near-duplicate of the next."""
    split = (text.split(" ") for text in texts)
    texts = [" ".join(" ".join(words[start::stride]) for start in range(stride)) for words in split]
    for number in range(files):
        write_jsonl(lake / f"{stride:02}-{number}.jsonl", texts[number::files])


def measure(title: str, config: Path) -> tuple[float, float, float]:
    """Seconds, and the peak resident memory of the Python driver and of the JVM, which here is the executor too."""
    start, driver, jvm = time.perf_counter(), 0, 0
    with open(config.with_suffix(".json"), "w+") as output, open(config.with_suffix(".log"), "w+") as log:
        child, java = psutil.Popen(cold_run(config), stdout=output, stderr=log), []
        while child.poll() is None:
            with suppress(psutil.Error):
                java = java or [each for each in child.children() if each.name() == "java"]
                driver, jvm = max(driver, child.memory_info().rss), max([jvm, *(j.memory_info().rss for j in java)])
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                child.wait(0.1)
    seconds = time.perf_counter() - start
    if child.returncode:
        sys.exit(config.with_suffix(".log").read_text())
    stages = json.loads(config.with_suffix(".json").read_text())["stages"]
    split = ", ".join(f"{name} {stages[name]['seconds']:.1f}" for name in ("ingest_lake", "curate", "tokenize"))
    print(f"{title}: {seconds:.1f} s ({split}), {stages['curate']['outputs']['kept']:,} kept; ", end="")
    print(f"driver {driver / 1e6:.0f} MB, JVM {jvm / 1e6:.0f} MB", flush=True)
    return seconds, driver, jvm


if __name__ == "__main__":
    with workplace(__doc__) as (scratch, corpus):
        lake = scratch / "lake"
        add_copy(lake, corpus.texts[:100], 1, files=1)
        measure("compiling", write_config(scratch / "compiling", lake, filters="gopher"))
        fixed, _, _ = measure("100 documents", write_config(scratch / "tiny", lake, filters="gopher"))
        add_copy(lake, corpus.texts, 1)
        small = measure("the corpus", write_config(scratch / "small", lake, filters="gopher"))
        for stride in range(2, 11):
            add_copy(lake, corpus.texts, stride)
        large = measure("ten times", config := write_config(scratch / "large", lake, filters="gopher"))
        add_copy(lake, corpus.texts[::10], 11, files=1)
        increment = measure("1% more", config)
        print(f"time: {large[0] / small[0]:.1f} times (target 10)")
        print(f"memory: the driver {large[1] / small[1]:.2f} times (target 1.5), the JVM {large[2] / small[2]:.2f}")
        print(f"the increment: {increment[0] / large[0]:.1%} of the rebuild (target 25%); ", end="")
        print(f"{(increment[0] - fixed) / (large[0] - fixed):.1%} beyond what 100 documents take")
