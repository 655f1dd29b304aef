"""A rerun over 10,000 unchanged files: the target is that it opens none of them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _prose import json_rows

FILES = 10_000
# Executors' opens would escape the audit hook, so the child also says whether it started any.
CHILD = """
import sys, psutil, lakemill
lake, opened = sys.argv[1] + "/lake/", []
sys.addaudithook(lambda event, arguments: event == "open" and str(arguments[0]).startswith(lake) and opened.append(1))
lakemill.run(lakemill.load_config(sys.argv[1] + "/lakemill.yaml"), until="ingest_lake")
print(f"files opened by the driver: {len(opened)}, child processes: {len(psutil.Process().children(recursive=True))}")
"""


def main(folder: Path) -> None:
    for number, row in enumerate(json_rows(FILES, 300, 0)):
        file = folder / "lake" / str(number % 100) / f"{number}.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(row)
    (folder / "lakemill.yaml").write_text(json.dumps({"name": "bench", "sources": [{"name": "a", "path": "lake"}]}))
    seconds = []
    for title in ("first run", "rerun"):
        start = time.perf_counter()
        report = subprocess.run([sys.executable, "-c", CHILD, folder], check=True, stdout=subprocess.PIPE, text=True)
        seconds.append(time.perf_counter() - start)
        print(f"{title}: {seconds[-1]:.1f} s, {report.stdout.strip()}")
    print(f"the rerun takes {seconds[1] / seconds[0]:.0%} of the first run's time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(os.path.realpath(scratch)))
