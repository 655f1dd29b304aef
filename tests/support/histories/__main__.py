"""Play histories until enough faults have struck. This process imports everything once, and forks the workers."""

import argparse
import gc
import itertools
import json
import shutil
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import lakemill
from lakemill.pipeline import erasing, garbage
from support.etl import KEEP_ALL, TINY_MODEL, Pipeline, documents, write_jsonl
from support.histories import workers
from support.histories.history import History
from support.kafka import Topic
from support.sparkless import sparkless

_TRAINING_EVERY = 4  # histories
_MOST_FAILURES = 10


def warm_up(folder):
    pipeline = Pipeline(folder, curate=KEEP_ALL | {"validation_fraction": 0.3}, evaluate={"prompts": []}, **TINY_MODEL)
    write_jsonl(pipeline.lake / "a.jsonl", documents(30))
    with Topic(mock=True) as topic:
        pipeline.settings["sources"].append({"name": "feed", "kafka": topic.settings})
        lakemill.run(pipeline.home.config)
    garbage.collect(pipeline.home, dry_run=False)
    gc.collect()
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--faults", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0, help="the first history's; each next one adds 1")
    arguments, started = parser.parse_args(), time.monotonic()
    workers.hasten()
    erasing._SECONDS_BETWEEN_TASKS = 0  # every run that is between two stages here has been killed, or stalls
    warm_up(arguments.folder / "warm")
    faults, commands, failed = Counter(), Counter(), []
    for seed in itertools.count(arguments.seed):
        folder = arguments.folder / f"seed-{seed}"
        with Topic(mock=True) as topic:
            history = History(folder, seed, topic, trains=seed % _TRAINING_EVERY == 0)
            try:
                history.play()
                shutil.rmtree(folder)
            except Exception:
                failed.append(seed)
                print(f"History {seed} failed. Its files are in {folder}.", *history.log, sep="\n")
                print(traceback.format_exc())
        faults, commands = faults + history.faults, commands + history.commands
        totals = {"histories": seed - arguments.seed + 1, "failed": failed, "faults": faults, "commands": commands}
        print(json.dumps(totals | {"seconds": round(time.monotonic() - started)}), flush=True)
        if faults.total() >= arguments.faults or len(failed) >= _MOST_FAILURES:
            sys.exit(bool(failed))


if __name__ == "__main__":
    with sparkless():
        main()
