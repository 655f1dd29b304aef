"""Building the wheel, and installing it with only the dependencies that its metadata asks for.

The dependencies are links into this environment, which saves minutes and downloads nothing.
"""

import csv
import json
import os
import subprocess
import sys
import sysconfig
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).parents[2]
_PACKAGES = Path(sysconfig.get_path("purelib"))


def build_wheel(folder):
    """It is built from the source archive, as an installer would."""
    _call(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT)
    [wheel] = folder.glob("*.whl")
    return wheel


class Installation:
    """A virtual environment like that of `pip install 'WHEEL[extra]'`. The checkout is out of its reach."""

    def __init__(self, folder, wheel, extra=None):
        _call(sys.executable, "-m", "venv", "--without-pip", folder)
        self.python, self.command = folder / "bin" / "python", folder / "bin" / "lakemill"
        _call(sys.executable, "-m", "pip", "--python", self.python, "install", "--no-deps", wheel)
        [self.packages] = folder.glob("lib/*/site-packages")
        self.dependencies = _dependencies(self.packages, extra)
        _link(self.dependencies, self.packages)

    def lakemill(self, *arguments, **options):
        return _call(self.command, *arguments, **options)

    def lakemill_json(self, *arguments, **options):
        return json.loads(self.lakemill(*arguments, "--json", **options))

    def execute(self, code, *arguments, **options):
        return _call(self.python, "-P", "-c", code, *arguments, **options)


def environment(**more):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PATH"] += f"{os.pathsep}{sys.prefix}/jdk/bin"  # where `make setup` may have put Java
    return variables | {name: str(value) for name, value in more.items()}


def _call(*command, status=0, cwd=None, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment(**variables), capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@cache
def _installed(packages):
    return {canonicalize_name(each.name): each for each in distributions(path=[str(packages)])}


def _dependencies(packages, extra):
    """The names of the distributions that lakemill, as installed in `packages`, needs for an extra."""
    known = _installed(_PACKAGES) | {"lakemill": _installed(packages)["lakemill"]}
    assert extra is None or extra in known["lakemill"].metadata.get_all("Provides-Extra")
    seen, pending = set(), [("lakemill", extra or "")]
    while pending:
        name, extra = wanted = pending.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        for needed in map(Requirement, known[name].requires or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                found = known[key := canonicalize_name(needed.name)]
                assert needed.specifier.contains(found.version, prereleases=True), f"{name} needs {needed}"
                pending += [(key, each) for each in ("", *needed.extras)]
    return {name for name, _ in seen} - {"lakemill"}


@cache
def _files(name):
    rows = csv.reader(_installed(_PACKAGES)[name].read_text("RECORD").splitlines())
    return {path for path, *_ in rows if not path.startswith("..") and "__pycache__" not in path}


def _link(names, packages):
    """A folder is linked whole, unless another distribution has files in it too, as in a namespace package."""
    wanted = set().union(*map(_files, names))
    unwanted = set().union(*map(_files, _installed(_PACKAGES))) - wanted
    shared = {folder for parent in set(map(os.path.dirname, unwanted)) for folder in _prefixes(parent)}
    links = {next(prefix for prefix in _prefixes(file) if prefix not in shared) for file in wanted}
    for link in links | {os.path.join(os.path.dirname(link), "__pycache__") for link in links}:
        if (_PACKAGES / link).exists():
            (packages / link).parent.mkdir(parents=True, exist_ok=True)
            (packages / link).symlink_to(_PACKAGES / link)


def _prefixes(path):
    parts = path.split("/")
    return ("/".join(parts[: count + 1]) for count in range(len(parts)))
