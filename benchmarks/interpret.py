"""Attribution and head patching on GPT-2, beside TransformerLens: agreement, and the time of a full head sweep.

TransformerLens runs in an environment of its own, made under .tools/ on first use, by way of interpret_peer.py.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

from lakemill_serving import interpret

MODEL = "openai-community/gpt2"
PEER = "transformer-lens==4.5.0"
TOLERANCE, SPEEDUP = 1e-3, 1.5
SENTENCE = "When {} and {} went to the store, {} gave a drink to"
NAMES = [("Mary", "John"), ("Tom", "James"), ("Dan", "Sarah"), ("Amy", "Martin")]
CASES = {
    "1 pair, differing late": {
        "clean": [SENTENCE.format("Mary", "John", "John")],
        "corrupted": [SENTENCE.format("Mary", "John", "Mary")],
        "answer": [" Mary"],
        "against": [" John"],
    },
    # Here we gain nothing from skipping the positions before the first difference.
    "4 pairs, differing early": {
        "clean": [SENTENCE.format(a, b, b) for a, b in NAMES],
        "corrupted": [SENTENCE.format(b, a, a) for a, b in NAMES],
        "answer": [" " + a for a, _ in NAMES],
        "against": [" " + b for _, b in NAMES],
    },
}


def peer_python() -> Path:
    environment = Path(__file__).resolve().parents[1] / ".tools" / "transformer-lens"
    python, marker = environment / "bin" / "python", environment / "installed"
    wanted = [f"torch=={version('torch').partition('+')[0]}", PEER]
    if not marker.exists() or marker.read_text().split() != wanted:
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        marker.write_text(" ".join(wanted))
    return python


def run_peer() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [str(peer_python()), "-P", str(Path(__file__).with_name("interpret_peer.py")), str(result)]
        subprocess.run(command, input=json.dumps({"model": MODEL, "cases": CASES}), text=True, check=True)
        return json.loads(result.read_text())


def main() -> int:
    theirs = run_peer()
    model = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    met = True
    for name, case in CASES.items():
        peer = theirs[name]
        parts = interpret.attribution(model, case["clean"][0], answer=case["answer"][0], against=case["against"][0])
        started = time.perf_counter()
        sweep = interpret.patch(
            model, case["clean"], case["corrupted"], answer=case["answer"], against=case["against"], over="heads"
        )
        seconds = time.perf_counter() - started
        gap = sweep.clean_logit_difference - sweep.corrupted_logit_difference
        errors = {
            "head attribution": np.abs(np.array(parts.heads) - peer["heads"]).max(),
            "MLP attribution": np.abs(np.array(parts.mlps) - peer["mlps"]).max(),
            "head patching": np.abs(
                sweep.corrupted_logit_difference + gap * np.array(sweep.heads) - peer["patched"]
            ).max(),
        }
        print(f"{name}: {seconds:.1f} s against {peer['seconds']:.1f} s, {peer['seconds'] / seconds:.1f}x as fast")
        print("  largest difference, in logits: " + ", ".join(f"{what} {e:.1e}" for what, e in errors.items()))
        met &= max(errors.values()) <= TOLERANCE and peer["seconds"] / seconds >= SPEEDUP
    print(f"Targets (within {TOLERANCE}, {SPEEDUP}x as fast): {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
