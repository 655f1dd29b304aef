"""When a rank's threads may spin between kernels."""

import os
from contextlib import closing

import pytest
import torch

from lakemill_training.engine.spinning import SpinSwitch
from support import layouts
from support.processes import wait_for


def threads():
    return set(os.listdir("/proc/self/task"))


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
def test_threads_spin_only_while_they_do_not_wait_for_a_core():
    now, before = {"clock": 0.0, "waited": 1.0}, threads()

    def spins_after(seconds, waited):
        now.update(clock=now["clock"] + seconds, waited=now["waited"] + waited)
        switch.adjust()
        return switch.spinning

    with closing(SpinSwitch(layouts.CPU, lambda: now["waited"], lambda: now["clock"])) as switch:
        team = threads() - before
        assert len(team) > len(os.sched_getaffinity(0))  # which is what stops libgomp's spinning
        assert [spins_after(0.5, 0), spins_after(2, 1), spins_after(2, 0.1)] == [False, False, True]
        wait_for(lambda: not team & threads(), "the sleeping team to end", 60, 0.01)
        assert [spins_after(1, 0.05), spins_after(1, 0.6)] == [True, False]


@pytest.mark.usefixtures("two_threads")
def test_threads_never_spin_where_the_kernel_does_not_report_waiting():
    with closing(SpinSwitch(layouts.CPU, lambda: 0.0, iter(range(0, 100, 5)).__next__)) as switch:
        switch.adjust()
        assert not switch.spinning
