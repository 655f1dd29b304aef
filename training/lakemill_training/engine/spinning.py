"""Lets a rank's OpenMP threads spin between kernels only while nothing else wants their cores.

Spinning makes a step about a tenth faster on an idle machine, and several times slower on a busy one. libgomp reads
its spin count once, but all but stops spinning while it has more threads than cores. So a team of sleeping threads
turns spinning off, and ending that team turns it on again. The arithmetic is the same either way.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

_SECONDS_BETWEEN_LOOKS = 1.0
_BUSY = 0.2  # seconds that the threads wait for a core, in each second


def seconds_waited() -> float:
    """Sum the time that this process's threads were ready to run, and had no core."""
    nanoseconds = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has just ended
            nanoseconds += int((thread / "schedstat").read_text().split()[1])
    return nanoseconds / 1e9


@contextmanager
def _sleeping_team() -> Iterator[None]:
    start_team = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # that of torch's own copy of libgomp
    started, ended = threading.Event(), threading.Event()

    def lead() -> None:  # a team lives as long as the thread that started it
        start_team(ctypes.CDLL(None).getpid, None, len(os.sched_getaffinity(0)) + 1, 0)  # any work will do
        started.set()
        ended.wait()

    leader = threading.Thread(target=lead, name="sleeping-team", daemon=True)
    leader.start()
    started.wait()
    try:
        yield
    finally:
        ended.set()
        leader.join()


class SpinSwitch:
    """Call `adjust` after each step. Spinning starts off, and stays off where the kernel does not report waiting."""

    def __init__(
        self,
        device: torch.device,
        waited: Callable[[], float] = seconds_waited,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._waited, self._clock, self._team = waited, clock, ExitStack()
        self.spinning = True
        self._applies = (
            device.type == "cpu"
            and torch.get_num_threads() > 1
            and hasattr(os, "sched_getaffinity")
            and hasattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel")
        )
        if self._applies:
            self._switch(spinning=False)

    def adjust(self) -> None:
        if self._applies and (seconds := self._clock() - self._looked) >= _SECONDS_BETWEEN_LOOKS:
            waited = self._waited()
            self._switch(spinning=waited > 0 and waited - self._waited_then < _BUSY * seconds)

    def close(self) -> None:
        self._team.close()

    def _switch(self, *, spinning: bool) -> None:
        if spinning:
            self._team.close()
        elif self.spinning:
            self._team.enter_context(_sleeping_team())
        self.spinning, self._looked, self._waited_then = spinning, self._clock(), self._waited()
