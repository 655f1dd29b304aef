"""What scoring costs: a task beside lm-eval's own command, and judging with the champion's scores cached.

Every figure is the wall time of a whole command, start-up included, on `distilbert/distilgpt2`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

MODEL = "distilbert/distilgpt2"
BIN = Path(sys.executable).parent
QUIET = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
DIRECT_TASK = {
    "task": "ours",
    "dataset_path": "json",
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "query",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}


def timed(folder: Path, *command: object) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run(list(map(str, command)), cwd=folder, env=QUIET, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began, done.stdout


def paragraphs() -> list[str]:
    from pydoc_data.topics import topics

    parts = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    return sorted(part for part in parts if len(part.split()) > 45)


def write_inputs(folder: Path, questions: Path | None, count: int) -> None:
    texts = paragraphs()
    if questions:
        lines = questions.read_text(encoding="utf-8").splitlines()[:count]
    else:
        words = [text.split() for text in texts[:count]]
        rows = (
            {"query": " ".join(w[:20]), "choices": [" ".join(w[n : n + 4]) for n in (20, 25, 30, 35)]} for w in words
        )
        lines = [json.dumps(row | {"gold": 0}) for row in rows]
    (folder / "questions.jsonl").write_text("\n".join(lines), encoding="utf-8")
    (folder / "general.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts[-200:]))
    config = {"name": "gate", "sources": [{"name": "docs", "path": "lake"}]}
    config["evaluate"] = {"tasks": [{"name": "ours", "path": "questions.jsonl"}]}
    (folder / "lakemill.yaml").write_text(yaml.safe_dump(config))
    data = {"dataset_kwargs": {"data_files": {"test": "questions.jsonl"}, "cache_dir": str(folder / "datasets")}}
    (folder / "ours.yaml").write_text(yaml.safe_dump(DIRECT_TASK | data))


def task_cost(folder: Path, rounds: int) -> None:
    direct = [BIN / "lm_eval", "--model", "hf", "--model_args", f"pretrained={MODEL},dtype=float32", "--device", "cpu"]
    direct += ["--tasks", "ours.yaml", "--batch_size", 8, "--output_path", "direct"]
    ours, theirs = [], []
    for _ in range(rounds):
        shutil.rmtree(folder / ".lakemill", ignore_errors=True)
        seconds, output = timed(folder, BIN / "lakemill", "models", "score", MODEL, "--json")
        ours.append(seconds)
        theirs.append(timed(folder, *direct)[0])
    found = json.loads(max((folder / "direct").rglob("results_*.json")).read_text())["results"]["ours"]["acc,none"]
    assert json.loads(output)["tasks"]["ours"]["acc"] == found
    print(f"A task: {min(ours):.1f} s, lm-eval {min(theirs):.1f} s: {min(ours) / min(theirs):.2f} times (target 1.1)")


def judging_cost(folder: Path) -> None:
    from huggingface_hub import snapshot_download

    files = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    for name in ("champion-model", "first", "second"):  # three models, as far as the cache can tell
        shutil.copytree(files, folder / name)
    compare = [BIN / "lakemill", "models", "compare", "--set", "evaluate.reference=[general.jsonl]", "champion-model"]
    afresh, cached = (timed(folder, *compare, challenger)[0] for challenger in ("first", "second"))
    print(f"Judging: both afresh {afresh:.1f} s, champion cached {cached:.1f} s: {cached / afresh:.0%} (target 60%)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, help="a multiple-choice file; by default, one is made up")
    parser.add_argument("--count", type=int, default=300, help="how many questions")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="lakemill-") as scratch:
        write_inputs(Path(scratch), options.questions, options.count)
        task_cost(Path(scratch), options.rounds)
        judging_cost(Path(scratch))


if __name__ == "__main__":
    main()
