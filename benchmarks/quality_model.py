"""Does the filter make a better model? The same tokens of a filtered and an unfiltered lake, over three seeds.

The labelled documents are divided in three: examples for the filter, good text to score on, and the lake.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

from _curating import json_of, write_jsonl
from _labelled import labelled_rows

EXAMPLES, SCORED, SEEDS, STEPS = 100, 80, (1, 2, 3), 150


def run(folder: Path, name: str, curate: dict, seed: int) -> dict:
    settings = {
        "name": name,
        "sources": [{"name": "web", "path": "lake.jsonl"}],
        "curate": curate,
        "tokenizer": {"vocab_size": 2048},
        "model": {"layers": 2},
        "train": {"steps": STEPS, "global_batch": 8, "micro_batch": 8, "seed": seed},
        "evaluate": {"reference": ["scored.jsonl"], "prompts": []},
    }
    (config := folder / "lakemill.yaml").write_text(json.dumps(settings))
    stages = json_of([sys.executable, "-m", "lakemill", "run", "--until=evaluate", "--json", "-c", config])["stages"]
    return {name: stage["outputs"] for name, stage in stages.items()}


if __name__ == "__main__":
    rows = labelled_rows()
    good, bad = ([row["text"] for row in rows if row["label"] == label] for label in (1, 0))
    files = {"good": good[:EXAMPLES], "bad": bad[:EXAMPLES], "scored": good[EXAMPLES : EXAMPLES + SCORED]}
    files["lake"] = good[EXAMPLES + SCORED :] + bad[EXAMPLES:]
    with tempfile.TemporaryDirectory() as scratch:
        for name, texts in files.items():
            write_jsonl(Path(scratch, f"{name}.jsonl"), texts)
        means = []
        for name, curate in (("unfiltered", {}), ("filtered", {"quality": {"good": "good.jsonl", "bad": "bad.jsonl"}})):
            runs = [run(Path(scratch), name, curate, seed) for seed in SEEDS]
            figures, train = [each["evaluate"]["reference"] for each in runs], runs[0]["train"]
            means.append(mean(figures))
            print(
                f"{name}: {runs[0]['curate']['kept']} of {len(files['lake'])} documents, {train['tokens']:,} tokens "
                f"({train['epochs']['web']:.2f} epochs): {means[-1]:.4f} bits per byte "
                f"({', '.join(f'{each:.4f}' for each in figures)})",
                flush=True,
            )
        print(f"the filter changes bits per byte by {means[1] / means[0] - 1:+.1%} (target: below zero)")
