"""The releases, and running either a release's code or the checkout's."""

import json
import os
import select
import subprocess
import sys
import tempfile
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path

from support.processes import kill_tree

# To add a release, give it a line here and run `python tests/pin_release.py VERSION`.
RELEASES = {
    "0.1.0": "011e62e85ec3a36db19c2feee949d966f82198f9",
}

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[2]


class Code:
    """A source tree of lakemill, run with the dependencies of this environment."""

    def __init__(self, root, scratch):
        self.root, self._scratch, self._imports = root, scratch, scratch / "imports.jsonl"
        project = tomllib.loads((root / "pyproject.toml").read_text())
        self.entry_point = project["project"]["scripts"]["lakemill"]
        packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        path = [HERE / "witness", *((root / package).parent for package in packages)]
        self._variables = {"PYTHONPATH": os.pathsep.join(map(str, path)), "NOTE_IMPORTS_IN": str(self._imports)}

    @classmethod
    def present(cls, scratch):
        return cls(CHECKOUT, scratch)

    @classmethod
    def released(cls, version, scratch):
        commit, root = RELEASES[version], scratch / "source"
        archive = subprocess.run(["git", "-C", CHECKOUT, "archive", commit], capture_output=True)
        assert archive.returncode == 0, (
            f"Release {version} is commit {commit}, which this clone's history lacks. "
            f"In a shallow clone, run `git fetch --unshallow`. Git said: {archive.stderr.decode()}"
        )
        root.mkdir()
        subprocess.run(["tar", "-x", "-C", root], input=archive.stdout, check=True)
        return cls(root, scratch)

    def start(self, script, *arguments, **options):
        command = [sys.executable, "-P", HERE / script, self.entry_point, *arguments]
        return subprocess.Popen(command, env=os.environ | self._variables, stdout=subprocess.PIPE, text=True, **options)

    @contextmanager
    def shell(self, folder):
        """A command line in `folder`. Its commands run one after another, in one process."""
        with tempfile.TemporaryDirectory(dir=self._scratch) as scratch, open(f"{scratch}/log", "w") as log:
            process = self.start("command_loop.py", cwd=folder, stdin=subprocess.PIPE, stderr=log)
            try:
                yield Shell(process, Path(scratch, "output"), Path(log.name))
                process.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(60)
            finally:
                if process.poll() is None:
                    kill_tree(process)

    def assert_no_other_code_ran(self):
        """An installed lakemill is importable too, and a Spark worker or a rank could have picked it up."""
        notes = [json.loads(line) for line in self._imports.read_text().splitlines()]
        assert {kind for kind, _ in notes} == {"rank", "spark worker", "other"}
        assert [note for note in notes if not Path(note[1]).is_relative_to(self.root)] == []


class Shell:
    def __init__(self, process, output, log):
        self._process, self._output, self._log, self._logged = process, output, log, 0

    def __call__(self, *arguments, status=0):
        """Run a command with --json, and return what it printed."""
        self.begin(*arguments, "--json")
        return json.loads(self.finish(status))

    def begin(self, *arguments):
        self._logged = self._log.stat().st_size
        print(json.dumps([list(map(str, arguments)), str(self._output)]), file=self._process.stdin, flush=True)

    def is_busy(self):
        return not select.select([self._process.stdout], [], [], 0)[0]

    def terminate(self):
        """Send SIGTERM to the command that has begun."""
        self._process.terminate()

    def finish(self, status=0):
        assert self._process.stdout.readline().strip() == str(status), self.log()
        return self._output.read_text()

    def log(self):
        """What the last command has written to standard error."""
        return self._log.read_bytes()[self._logged :].decode(errors="replace")
