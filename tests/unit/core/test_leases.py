import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from lakemill.errors import LakemillError
from lakemill.storage import fencing, locate
from lakemill.storage.leases import Lease, LeaseTaken

COUNT = """
import sys, pathlib
from lakemill.storage.leases import Lease
from lakemill.storage import locate
counter = pathlib.Path(sys.argv[1], "counter")
for _ in range(40):
    with Lease(locate(sys.argv[1]) / "lease", "counting"):
        counter.write_text(str(int(counter.read_text()) + 1))
"""
HOLD = """
import sys
from lakemill.storage.leases import Lease
from lakemill.storage import locate
with Lease(locate(sys.argv[1]), "holding"):
    print(flush=True)
    sys.stdin.read()
"""


def elsewhere(expires):
    return json.dumps({"purpose": "other work", "machine": "far", "pid": 1, "token": "t", "expires": expires}).encode()


def test_processes_under_a_lease_lose_no_update(tmp_path):
    (tmp_path / "counter").write_text("0")
    workers = [subprocess.Popen([sys.executable, "-c", COUNT, tmp_path]) for _ in range(3)]
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert (tmp_path / "counter").read_text() == "120"


def test_a_killed_holder_on_this_machine_is_replaced_at_once(tmp_path):
    file = locate(tmp_path / "lease")
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, file.uri], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as held:
        held.stdout.readline()
        with pytest.raises(LeaseTaken, match="during holding"), Lease(file, "mine", wait=False):
            pass
        held.kill()
    with Lease(file, "mine", wait=False) as lease:
        lease.confirm()


def test_a_holder_on_another_machine_counts_until_its_lease_expires(tmp_path):
    file = locate(tmp_path / "lease")
    expires = time.time() + 0.5
    file.write_bytes(elsewhere(expires))
    with Lease(file, "mine"):
        assert time.time() > expires


def test_the_heartbeat_keeps_a_lease_past_its_lifetime(tmp_path, monkeypatch):
    monkeypatch.setattr("lakemill.storage.leases.LIFETIME_SECONDS", 1.5)
    file = locate(tmp_path / "lease")
    with Lease(file, "mine"):
        time.sleep(2)
        with pytest.raises(LeaseTaken), Lease(file, "other", wait=False):
            pass


def test_a_holder_that_was_replaced_cannot_publish_or_release(tmp_path):
    file = locate(tmp_path / "lease")
    with Lease(file, "mine") as lease:
        (tmp_path / "lease").write_bytes(successor := elsewhere(time.time() + 60))
        with pytest.raises(LakemillError, match="another run took over"):
            lease.confirm()
    assert file.read_bytes() == successor


def test_one_of_many_racing_writers_wins_a_swap(tmp_path):
    file = locate(tmp_path / "file")
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda writer: file.swap(None, bytes([writer])), range(8)))
    assert won.count(True) == 1
    assert file.read_bytes() == bytes([won.index(True)])


def test_a_holder_that_was_replaced_can_neither_write_nor_delete(tmp_path):
    file, record = locate(tmp_path / "leases" / "lease"), locate(tmp_path / "folder" / "record")
    with Lease(file, "mine"):
        record.write_bytes(b"kept")
        (tmp_path / "leases" / "lease").write_bytes(elsewhere(time.time() + 60))
        folder = locate(tmp_path / "folder")
        for change in (lambda: record.write_bytes(b"x"), lambda: record.swap(b"kept", b"x"), folder.delete):
            with pytest.raises(fencing.LeaseLost):
                change()
    assert [path.read_bytes() for path in (tmp_path / "folder").glob("[!.]*")] == [b"kept"]


def test_a_takeover_is_settled_by_the_next_holder_if_its_own_settling_fails(tmp_path):
    file, settled = locate(tmp_path / "lease"), []
    file.write_bytes(elsewhere(0))
    with pytest.raises(ZeroDivisionError), Lease(file, "first", settle=lambda: 1 / 0):
        pass
    for purpose in ("second", "third"):
        with Lease(file, purpose, wait=False, settle=partial(settled.append, purpose)):
            pass
    assert settled == ["second"]


def test_a_lock_that_is_never_let_go_is_reported_with_its_process(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fencing, "LOCK_WARNING_SECONDS", 0.05)
    monkeypatch.setattr(fencing, "LOCK_TIMEOUT_SECONDS", 0.3)
    with fencing.fenced(str(tmp_path)), pytest.raises(LakemillError, match=f"Process {os.getpid()} has kept"):
        locate(tmp_path / "lease").swap(None, b"x")
    assert "continue it or end it" in caplog.text
