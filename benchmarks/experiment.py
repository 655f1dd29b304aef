"""Four variants of the rate on an empty home: the target is at most 1.15 times their training and scoring alone."""

import json
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

from _curating import json_of
from _prose import json_rows
from _recipes import TUNED, changed, lakemill

RATES = "0.002,0.004,0.008,0.016"
STEPS = 100


def main(folder: Path) -> None:
    (folder / "lake").mkdir()
    (folder / "lake" / "documents.jsonl").write_bytes(b"\n".join(json_rows(5000, 200, 0)))
    settings = changed(TUNED, train={"steps": STEPS}, curate={"dedup": "exact"})
    settings["train"].pop("epochs", None)
    settings |= {"name": "bench", "sources": [{"name": "docs", "path": "lake"}]}
    (folder / "lakemill.yaml").write_text(json.dumps(settings))
    start = time.perf_counter()
    json_of(lakemill(folder, "experiment", "rates", "--vary", f"train.lr={RATES}", "--json"))
    whole, seconds, ran = time.perf_counter() - start, Counter(), Counter()
    for run in json_of(lakemill(folder, "status", "--json"))["runs"]:
        for name, stage in run["stages"].items():
            seconds[name] += stage["seconds"]
            ran[name] += stage["status"] == "ran"
    for name in seconds:
        print(f"{name:14} ran {ran[name]} time(s), {seconds[name]:6.1f} s")
    alone = seconds["train"] + seconds["evaluate"]
    print(f"the experiment: {whole:.0f} s, {whole / alone:.2f} times its training and scoring ({alone:.0f} s)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(os.path.realpath(scratch)))
