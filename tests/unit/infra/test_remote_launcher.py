"""How the remote launcher reads a cluster's signs, from scripts. tests/services/infra has real nodes."""

import json
import signal
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from lakemill.errors import Interrupted, LakemillError, UsageError
from lakemill.storage import locate
from lakemill_training.launch import remote
from lakemill_training.launch.addresses import private_address
from lakemill_training.launch.events import RankEvent
from lakemill_training.launch.launchers import check_launcher
from lakemill_training.launch.scheduled import Node
from support.containers import own_address
from support.training_stage import configure

RUNNING = [Node(0, "running"), Node(1, "running")]
LOST = "Rank 0 failed with RuntimeError: Connection closed by peer"


class Scripted:
    """Each look takes the next scene: nodes with their events, or something to call. The last one stays."""

    name = "Job j"

    def __init__(self, *scenes, found=("absent",)):
        self._scenes, self._found, self._lines, self.calls = list(scenes), list(found), [], []

    def find(self):
        return self._found.pop(0)

    def submit(self, command):
        self.calls.append("submit")

    def remove(self):
        self.calls.append("remove")

    def nodes(self):
        scene = self._scenes.pop(0) if len(self._scenes) > 1 else self._scenes[0]
        nodes, *events = scene() if callable(scene) else scene
        self._lines += [(event.rank, f"@lakemill {json.dumps(asdict(event))}") for event in events]
        return nodes

    def read(self):
        lines, self._lines = self._lines, []
        return lines


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Time passes only in pauses. Returns the error that the launch ends with."""
    clock = [0.0]
    time = SimpleNamespace(monotonic=lambda: clock[0], sleep=lambda seconds: clock.append(clock.pop() + seconds))
    monkeypatch.setattr(remote, "time", time)

    def launch(scheduled, sink=None):
        launcher = remote.RemoteLauncher(scheduled, configure(tmp_path), locate(str(tmp_path)))
        launcher.reattach()
        with pytest.raises(LakemillError) as failure:
            launcher.launch(Mock(model_dump_json=lambda **_: "{}"), sink or Mock())
        return failure.value

    return launch


def unreachable():
    raise LakemillError("Kubernetes does not answer.")


def test_the_node_that_failed_first_is_the_cause_even_if_it_reports_last(launch):
    down = [Node(0, "failed", "status 1"), RUNNING[1]]
    job = Scripted(
        [down, RankEvent("ended", 0, 1, LOST)], [down], [down], [down, RankEvent("ended", 1, 2, "Bad layout.")]
    )
    error = launch(job)
    assert (type(error), str(error)) == (UsageError, "Node 1 of Job j: Bad layout.")
    assert job.calls == ["submit", "remove"]


def test_a_node_that_dies_without_a_word_is_explained_by_the_scheduler(launch):
    evicted = Node(1, "failed", "Evicted: low on ephemeral-storage", "last line\n")
    error = launch(Scripted([RUNNING, RankEvent("ended", 0, 1, LOST)], [[Node(0, "failed"), evicted]]))
    assert str(error) == "Node 1 of Job j failed: Evicted: low on ephemeral-storage. Run again to resume.\n  last line"


def test_a_short_outage_is_sat_out_and_a_repeated_step_is_reported_once(launch):
    sink, step = Mock(), RankEvent("metrics", 0, 1, values={"loss": 2.0})
    job = Scripted([RUNNING, step], *[unreachable] * 100, [RUNNING, step], [RUNNING, RankEvent("ended", 0, 1, "NaN.")])
    assert "NaN" in str(launch(job, sink))
    sink.metrics.assert_called_once_with(1, {"loss": 2.0})


def test_a_long_outage_leaves_the_job_for_the_next_attempt(launch):
    job = Scripted([RUNNING], unreachable)
    assert "goes on; run again to reattach" in str(launch(job)) and job.calls == ["submit"]


def test_a_stale_job_is_gone_before_another_is_submitted_and_a_usable_one_is_kept(launch):
    ending = [RUNNING, RankEvent("ended", 0, 1, "NaN.")]
    stale, usable = Scripted(ending, found=["stale", "stale", "absent"]), Scripted(ending, found=["usable"])
    launch(stale), launch(usable)
    assert stale.calls == ["remove", "submit", "remove"] and usable.calls == ["remove"]


def test_a_signal_removes_the_job_and_waits_until_the_nodes_have_saved(launch):
    def signalled():
        signal.raise_signal(signal.SIGTERM)
        return [RUNNING]

    sink, endings = Mock(), [RankEvent("ended", node, 75, "Saved.") for node in (0, 1)]
    job = Scripted(signalled, *[[RUNNING]] * 5, [RUNNING, RankEvent("checkpoint", 0, 7, "s3://c"), *endings])
    assert isinstance(launch(job, sink), Interrupted) and "remove" in job.calls
    sink.checkpoint.assert_called_once_with(7, "s3://c")


def test_a_job_with_one_node_still_waiting_gives_up_with_its_reason(launch):
    error = launch(Scripted([[RUNNING[0], Node(1, "waiting", "ImagePullBackOff: no such image")]]))
    assert "did not start in 60 minute(s): ImagePullBackOff: no such image" in str(error)


def test_a_launcher_is_refused_before_any_work_if_its_nodes_could_not_train(tmp_path):
    with pytest.raises(UsageError, match=r"(?s)launcher batch.*cluster\.image is not set.*home is /"):
        check_launcher(configure(tmp_path, train={"launcher": "batch"}))


def test_a_node_whose_peer_never_comes_gives_up_and_says_so():
    address = own_address()
    options = [f"--master-addr={address}", f"--local-addr={address}", "--master-port=29500", "--rdzv-conf=timeout=1"]
    command = [sys.executable, "-m", "lakemill_training.launch.agent", "0", address, "--nnodes=2", *options]
    done = subprocess.run([*command, "--no-python", "true"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and f"The nodes did not all meet at {address}" in done.stderr


def test_a_batch_main_node_listens_on_the_address_that_other_nodes_reach():
    assert private_address({"127.0.0.1": "lo", "169.254.172.2": "ecs-eth0", "10.77.16.5": "eth0"}) == "10.77.16.5"
