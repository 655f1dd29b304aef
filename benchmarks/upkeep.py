"""A home that is 2,000 small ingests old. The targets: commands cost at most twice what they do on the same documents
ingested at once, and an idle run over 20,000 files stores under 20 KB."""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

from _prose import json_rows

DOCUMENTS, WORDS = 5, 300  # of one small ingest
IDLE_FILES = 20_000
ROUNDS = 5
CONFIG = {"name": "bench", "sources": [{"name": "docs", "path": "lake", "id_field": "id"}]}
# Runs a command, and adds the CPU time of the processes that it leaves to end by themselves, such as Spark's JVM.
# It also reports the time after the imports, which are most of a small command's.
CHILD = """
import atexit, os, sys, time, psutil
import lakemill.pipeline.erasing, lakemill.pipeline.prepare, lakemill.pipeline.runner, sqlalchemy.dialects.sqlite
import lakemill_etl.erasure.eraser, lakemill_etl.lineage.fates, lakemill_etl.stages.ingest_lake, pyiceberg.catalog.sql
from lakemill.cli.main import main

imported = time.process_time()
try:
    main()
finally:
    own, family = time.process_time(), [psutil.Process(), *psutil.Process().children(recursive=True)]
    with open(os.environ["TIMES"], "w") as file:
        print(sum(sum(each.cpu_times()[:4]) for each in family), own - imported, file=file)
"""


def add_file(folder: Path, number: int) -> None:
    file = folder / "lake" / f"{number:05}.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"\n".join(json_rows(DOCUMENTS, WORDS, number)))
    (folder / "lakemill.yaml").write_text(json.dumps(CONFIG))


def ingest(folder: Path) -> None:
    """Run what Airflow's ingest DAG runs, but in this process."""
    import lakemill

    lakemill.run(folder / "lakemill.yaml", until="ingest_stream")


def stored_bytes(folder: Path, pattern: str = "*") -> int:
    return sum(file.stat().st_size for file in folder.rglob(pattern) if file.is_file())


def build(folder: Path, ingests: int) -> None:
    """Make the two homes, or go on with those that are there, and keep a copy of each to start every round from."""
    aged, fresh, saved = folder / "aged", folder / "fresh", folder / "saved"
    if saved.exists():
        restore(folder)
    done = len(list(aged.glob("lake/*")))
    if done >= ingests and saved.exists():
        return
    shutil.rmtree(saved, ignore_errors=True)
    started = time.perf_counter()
    for number in range(max(done - 1, 0), ingests):
        add_file(aged, number)
        ingest(aged)
        if (number + 1) % 100 == 0:
            print(f"{number + 1:,} ingests, {time.perf_counter() - started:.0f} s", file=sys.stderr)
    shutil.rmtree(fresh, ignore_errors=True)
    for number in range(ingests):
        add_file(fresh, number)
    ingest(fresh)
    for home in (aged, fresh):
        shutil.copytree(home, folder / "saving" / home.name, dirs_exist_ok=True)
    (folder / "saving").rename(saved)


def restore(folder: Path) -> None:
    """Put both homes back as they were built. A home works only at the place where it was made."""
    for name in ("aged", "fresh"):
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(folder / "saved" / name, folder / name)


def cpu_seconds(folder: Path, *command: str) -> tuple[float, float]:
    """Return the CPU seconds of a command with all its processes, and those of its own process after the imports."""
    environment = os.environ | {"TIMES": str(folder / "times")}
    done = subprocess.run([sys.executable, "-c", CHILD, *command], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    whole, after_imports = map(float, (folder / "times").read_text().split())
    return whole, after_imports


def compare(folder: Path) -> None:
    ingests = len(list(folder.glob("aged/lake/*")))
    print(f"after {ingests:,} ingests of {DOCUMENTS} documents:")
    for name in ("aged", "fresh"):
        home = folder / name / ".lakemill"
        data, tables = stored_bytes(home, "*.parquet"), stored_bytes(home / "warehouse")
        print(
            f"  {name}: {len(list(home.rglob('*.parquet')))} data files, {data / 1e6:.2f} MB;",
            f"table metadata {(tables - data) / 1e6:.2f} MB; {len(list(home.glob('pipelines/*/runs/*')))} run records",
            f"and their pins, {stored_bytes(home / 'pipelines') / 1e6:.2f} MB",
        )
    times = defaultdict(list)
    for round_ in range(ROUNDS):
        restore(folder)
        key = f"{ingests * round_ // ROUNDS}-1"
        for name in ("aged", "fresh"):
            times["trace doc", name].append(cpu_seconds(folder / name, "trace", "doc", key))
            times["erase", name].append(cpu_seconds(folder / name, "erase", "--doc", key, "--yes"))
    restore(folder)
    for number in range(ingests, ingests + 2 * ROUNDS):  # as many as lie between one upkeep and the next
        for name in ("aged", "fresh"):
            add_file(folder / name, number)
            times["ingest", name].append(cpu_seconds(folder / name, "run", "--until", "ingest_stream"))
    print("CPU seconds, aged against fresh (target for the whole command: at most 2 times):")
    for command in ("ingest", "trace doc", "erase"):
        typical = mean if command == "ingest" else median  # a mean counts the runs that do upkeep
        for part, label in enumerate(("whole command", "lakemill's process after its imports")):
            aged, fresh = (typical(each[part] for each in times[command, name]) for name in ("aged", "fresh"))
            print(f"  {command}, {label}: {aged:.2f} against {fresh:.2f}, {aged / fresh:.2f} times")
    slowest = max(whole for whole, _ in times["ingest", "aged"])
    print(f"  the slowest ingest: {slowest / median(whole for whole, _ in times['ingest', 'fresh']):.2f} times")


def idle_run(folder: Path) -> None:
    (folder / "lake").mkdir(parents=True)
    for number, row in enumerate(json_rows(IDLE_FILES, 20, 0)):
        (folder / "lake" / f"{number}.jsonl").write_bytes(row)
    (folder / "lakemill.yaml").write_text(json.dumps(CONFIG))
    sizes = []
    for _ in range(4):
        ingest(folder)
        sizes.append(stored_bytes(folder / ".lakemill"))
    most = max(after - before for before, after in pairwise(sizes))
    print(f"an idle run over {IDLE_FILES:,} files adds {most / 1e3:.1f} KB under home (target: under 20)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ingests", type=int, default=2000)
    parser.add_argument("--folder", help="keep the aged home here, and reuse it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(os.path.realpath(options.folder or scratch))
        builder = multiprocessing.get_context("spawn").Process(target=build, args=(kept, options.ingests))
        builder.start()  # in a process of its own, so that its Spark and its open catalogs are gone afterwards
        builder.join()
        assert builder.exitcode == 0
        compare(kept)
        idle_run(Path(os.path.realpath(scratch)) / "idle")
