"""`trace` on a million documents. The target: within 5 times `models list`, and no JVM."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from _prose import json_rows

DOCUMENTS = 1_000_000
CONFIG = {
    "name": "bench",
    "sources": [{"name": "docs", "path": "lake", "id_field": "id"}],
    "curate": {"filters": "none", "dedup": "exact", "validation_fraction": 0.001},
    "tokenizer": {"vocab_size": 1024, "sample_megabytes": 1},
    "model": {"layers": 1, "hidden": 32, "heads": 2},
    "train": {"steps": 100, "seq_len": 128, "global_batch": 16, "micro_batch": 16},
}
# The command line, which fails if it starts a JVM.
CHILD = """
import sys
from lakemill.cli.main import main

def refuse(event, arguments):
    if event == "subprocess.Popen" and any(word in str(arguments[1]) for word in ("java", "spark")):
        raise SystemExit("a JVM was started")

sys.addaudithook(refuse)
main()
"""


def build(folder: Path) -> None:
    (folder / "lake").mkdir(parents=True, exist_ok=True)
    for seed in range(10):
        (folder / "lake" / f"{seed}.jsonl").write_bytes(b"\n".join(json_rows(DOCUMENTS // 10, 20, seed)))
    (folder / "lakemill.yaml").write_text(json.dumps(CONFIG))
    subprocess.run([sys.executable, "-m", "lakemill", "run"], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def timed(folder: Path, *command: str) -> tuple[float, dict]:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", CHILD, *command, "--json"], cwd=folder)
        seconds.append(time.perf_counter() - start)
    return median(seconds), json.loads(output)


def main(folder: Path) -> None:
    if not (folder / ".lakemill" / "mlflow").exists():
        build(folder)
    baseline, _ = timed(folder, "models", "list")
    step_seconds, step = timed(folder, "trace", "step", "57")
    doc_seconds, doc = timed(folder, "trace", "doc", step["documents"][0]["key"])
    assert 57 in doc["models"][0]["steps"]
    print(f"models list: {baseline:.1f} s")
    for name, seconds in (("trace step", step_seconds), ("trace doc", doc_seconds)):
        print(f"{name}: {seconds:.1f} s, {seconds / baseline:.2f} times that (target: at most 5)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="keep the pipeline here, and reuse it")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(os.path.realpath(parser.parse_args().folder or scratch)))
