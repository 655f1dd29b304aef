"""Starting servers on loopback, and running the `lakemill` command, from tests."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

LAKEMILL = str(Path(sys.executable).with_name("lakemill"))
# The command line, which SIGKILLs itself just before its Nth commit to a table.
DOOMED = """
import os, signal, sys
from lakemill.cli.main import main
from lakemill_etl.tables.store import Tables

commit, left = Tables.commit, iter(range(int(sys.argv.pop(1)), 0, -1))
Tables.commit = lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(left) == 1 else commit(*a, **k)
main()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition, what, seconds=180, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def kill_tree(process):
    """SIGKILL a process that the test started, and its descendants."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@contextmanager
def server(command, port, log, **popen):
    """Run a server until the block ends. One that does not come up fails the test."""
    with open(log, "ab") as output:
        process = subprocess.Popen([str(part) for part in command], stdout=output, stderr=output, **popen)
    try:
        wait_for(lambda: process.poll() is not None or is_listening(port), command[0])
        assert process.poll() is None, Path(log).read_text()
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process)


def lakemill(*arguments, status=0, **options):
    done = subprocess.run([LAKEMILL, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    return done


def lakemill_json(*arguments, **options):
    return json.loads(lakemill(*arguments, "--json", **options).stdout)
