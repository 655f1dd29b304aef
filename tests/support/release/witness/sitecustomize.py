"""On PYTHONPATH, this makes every Python process note where it imports lakemill's packages from."""

import json
import os
import sys
from importlib.machinery import PathFinder


class _Witness:
    def find_spec(self, name, path=None, target=None):
        if name.startswith("lakemill") and "." not in name and (spec := PathFinder.find_spec(name)):
            kind = "rank" if "RANK" in os.environ else "spark worker" if "SPARK_REUSE_WORKER" in os.environ else "other"
            with open(os.environ["NOTE_IMPORTS_IN"], "a") as notes:
                notes.write(json.dumps([kind, spec.origin]) + "\n")


sys.meta_path.insert(0, _Witness())
