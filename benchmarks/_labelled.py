"""Documents that people have labelled as good or bad, for the quality filter's benchmarks."""

import argparse
import json
import random
import sys
from pathlib import Path


def labelled_rows() -> list[dict]:
    """Read the file that the command line names, shuffled. Without one, the benchmark says so and ends."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--labelled", type=Path)
    known, sys.argv[1:] = parser.parse_known_args()
    if known.labelled is None:
        print("Not run: give --labelled FILE, JSON Lines with `text` and `label` (1 is good), such as TQ-IS.")
        sys.exit()
    rows = [json.loads(line) for line in known.labelled.read_bytes().splitlines()]
    random.Random(0).shuffle(rows)
    return [{"text": row["text"], "label": int(row["label"])} for row in rows]
