"""What the benchmarks of recipes share: the recipe that `init` writes, and whole runs, one to a core."""

import json
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import yaml
from _curating import CORES, json_of

from lakemill.cli.starter import RECIPE

TUNED = yaml.safe_load(RECIPE)


def changed(recipe: dict, **sections: dict) -> dict:
    return recipe | {name: recipe.get(name, {}) | values for name, values in sections.items()}


def lakemill(folder: Path, *arguments: object) -> list:
    return [sys.executable, "-m", "lakemill", *map(str, arguments), "-c", folder / "lakemill.yaml"]


def run(folder: Path, settings: dict, *options: str) -> dict:
    """The stages of one `lakemill run` on one core."""
    common = {"name": "bench", "tokenizer": {"vocab_size": 4096}, "evaluate": {"prompts": []}}
    folder.mkdir(exist_ok=True)
    (folder / "lakemill.yaml").write_text(json.dumps(changed(common | settings, train={"micro_batch": 16})))
    return json_of(lakemill(folder, "run", "--json", *options), OMP_NUM_THREADS="1")["stages"]


def on_all_cores(function: Callable, items: Iterable, scratch: Path) -> list:
    """Call `function(folder, item)` for each item. Calls that overlap get different folders."""
    free: SimpleQueue[Path] = SimpleQueue()
    for number in range(CORES):
        free.put(scratch / f"core-{number}")

    def call(item):
        try:
            return function(folder := free.get(), item)
        finally:
            free.put(folder)

    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(call, items))
