"""Writes tests/e2e/releases/VERSION.json from that release's own code. Usage: python tests/pin_release.py VERSION"""

import json
import sys
import tempfile
from pathlib import Path

import conftest  # noqa: F401 (it keeps every process on this machine)
from support.release.code import Code
from support.release.pins import collect, pin_file

if __name__ == "__main__":
    [version] = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as folder:
        pins = collect(Code.released(version, Path(scratch)), Path(folder))
    sections = (
        f"{json.dumps(section)}: {{\n"
        + ",\n".join(f" {json.dumps(name)}: {json.dumps(fact)}" for name, fact in sorted(facts.items()))
        + "\n}"
        for section, facts in pins.items()
    )
    pin_file(version).write_text("{\n" + ",\n".join(sections) + "\n}\n")
