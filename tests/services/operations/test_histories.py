"""Seeded random histories, with kills, stalls, lost replies and overlaps, against a simple model of the tables.

LAKEMILL_HISTORY_FAULTS=1000 gives the long form, and LAKEMILL_HISTORY_SEED chooses the first history.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

FAULTS = int(os.environ.get("LAKEMILL_HISTORY_FAULTS", "20"))
SEED = os.environ.get("LAKEMILL_HISTORY_SEED", "0")


def test_the_tables_equal_the_model_and_verify_passes_after_every_step_of_random_histories(tmp_path):
    # In a process of its own, since it forks its workers and replaces the leases' clock.
    command = [sys.executable, "-m", "support.histories", tmp_path, f"--faults={FAULTS}", f"--seed={SEED}"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as player:
        for line in player.stdout:
            print(line, end="", flush=True)
    assert player.returncode == 0
    assert sum(json.loads(line)["faults"].values()) >= FAULTS
