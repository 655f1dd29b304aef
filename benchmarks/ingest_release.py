"""JSON Lines ingestion against the last release's code. The target: at most 10% slower."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from _prose import json_rows

CHECKOUT = Path(__file__).parents[1]
sys.path.insert(0, str(CHECKOUT / "tests"))
from support.release.code import RELEASES, Code  # noqa: E402

LAKES = {"long": (4, 10_000, 600), "short": (4, 100_000, 20)}  # files, rows a file, words a row
DESCRIBED = {"metadata": ["license"], "where": "license IN ('mit', 'cc-by')"}
# The first pipeline only starts Spark, whose fixed cost would hide a loss.
CHILD = """
import sys, time, psutil, lakemill
def spent():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return time.perf_counter(), sum(sum(each.cpu_times()[:4]) for each in family)
assert lakemill.__file__.startswith(sys.argv[1]), lakemill.__file__
for config in sys.argv[2:]:
    before = spent()
    lakemill.run(lakemill.load_config(config), until="ingest_lake")
    print(*(now - then for now, then in zip(spent(), before)))
"""


def write_lake(folder: Path, files: int, rows: int, words: int) -> None:
    folder.mkdir()
    for number in range(files):
        lines = (row[:-1] + b', "license": "mit"}\n' for row in json_rows(rows, words, number))
        (folder / f"{number}.jsonl").write_bytes(b"".join(lines))


def measure(code: Path, scratch: Path, settings: dict[str, object]) -> dict[str, tuple[float, ...]]:
    """Ingest each lake into a new home, and return the seconds on the clock and of CPU."""
    configs = {lake: scratch / f"{lake}.yaml" for lake in ("warm-up", *LAKES)}
    shutil.rmtree(scratch / "homes", ignore_errors=True)
    for lake, config in configs.items():
        sources = [{"name": "docs", "path": lake} | settings]
        config.write_text(json.dumps({"name": "bench", "home": f"homes/{lake}", "sources": sources}))
    path = os.pathsep.join(str(code / package) for package in ("core", "etl", "training", "serving"))
    command = [sys.executable, "-P", "-c", CHILD, code, *configs.values()]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(configs, (tuple(map(float, line.split())) for line in done.stdout.splitlines()), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, version = parser.parse_args().rounds, list(RELEASES)[-1]
    with tempfile.TemporaryDirectory() as folder:
        scratch, times = Path(folder), defaultdict(list)
        for lake, shape in (LAKES | {"warm-up": (4, 2000, 200)}).items():
            write_lake(scratch / lake, *shape)
        contenders = {
            f"release {version}": (Code.released(version, scratch).root, {}),
            "now": (CHECKOUT, {}),
            "now, with metadata and where": (CHECKOUT, DESCRIBED),
        }
        for _ in range(rounds):
            for name, (code, settings) in contenders.items():
                for lake, spent in measure(code, scratch, settings).items():
                    times[lake, name].append(spent)
        for lake, (files, rows, words) in LAKES.items():
            print(f"{files * rows:,} rows of {words} words (target for `now`: at most 1.10 times):")
            medians = {name: list(map(median, zip(*times[lake, name], strict=True))) for name in contenders}
            first_seconds, first_cpu = medians[f"release {version}"]
            for name, (seconds, cpu) in medians.items():
                ratios = f"{seconds / first_seconds:.2f} times; {cpu:.1f} s of CPU, {cpu / first_cpu:.2f} times"
                print(f"  {name}: {seconds:.2f} s, {ratios}")
