"""Ten times the lake: the target is at most 11 times the time and 1.5 times the peak memory."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from _prose import json_rows

FILE_ROWS, WORDS = 12_500, 600  # 50 MB
FILES = (2, 20)
# The first pipeline only starts Spark, whose fixed cost would otherwise flatter the ratio.
CHILD = """
import sys, time, lakemill
def timed(folder):
    start = time.perf_counter()
    lakemill.run(lakemill.load_config(f"{folder}/lakemill.yaml"), until="ingest_lake")
    return time.perf_counter() - start
print(timed(sys.argv[1]), timed(sys.argv[2]))
"""


def write_pipeline(folder: Path, files: int, rows: int) -> float:
    (folder / "lake").mkdir(parents=True)
    for number in range(files):
        (folder / "lake" / f"{number}.jsonl").write_bytes(b"\n".join(json_rows(rows, WORDS, number)))
    (folder / "lakemill.yaml").write_text(json.dumps({"name": "bench", "sources": [{"name": "a", "path": "lake"}]}))
    return sum(file.stat().st_size for file in (folder / "lake").iterdir()) / 1e6


def measure(files: int) -> tuple[float, float]:
    """Seconds once Spark is up, and the peak resident memory of the driver, the JVM and the workers together."""
    with tempfile.TemporaryDirectory() as scratch:
        warm_up, lake = Path(scratch, "warm-up"), Path(scratch, "measured")
        write_pipeline(warm_up, 2, 1000)
        megabytes = write_pipeline(lake, files, FILE_ROWS)
        child, peak = psutil.Popen([sys.executable, "-c", CHILD, warm_up, lake], stdout=subprocess.PIPE), 0
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in [child, *child.children(recursive=True)]))
            time.sleep(0.05)
        cold, seconds = map(float, child.stdout.read().split())
    print(f"{megabytes:6.0f} MB: {seconds:5.1f} s ({megabytes / seconds:.0f} MB/s), peak {peak / 1e6:.0f} MB", end="")
    print(f"; before it, a cold run on 8 MB took {cold:.1f} s")
    return seconds, peak


if __name__ == "__main__":
    small, large = map(measure, FILES)
    print(f"time: {large[0] / small[0]:.1f} times (target 11); memory: {large[1] / small[1]:.2f} times (target 1.5)")
