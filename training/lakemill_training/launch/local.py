"""Running a job's ranks on this machine, under torchrun."""

import logging
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import psutil

from lakemill.errors import Interrupted, LakemillError, UsageError
from lakemill_training.engine.job import Job, JobListener
from lakemill_training.launch.environment import environment
from lakemill_training.launch.events import RankEvent

log = logging.getLogger(__name__)

_GRACE_SECONDS = 0.5  # for the first cause of a failure to show itself
_EXIT_SECONDS = 10

Echo = Callable[[str], None]


def launch(job: Job, listener: JobListener) -> None:
    """Run the ranks until the last checkpoint is published. SIGTERM or SIGINT makes them save; a second ends them."""
    with tempfile.TemporaryDirectory(prefix="lakemill-ranks-") as scratch:
        Path(scratch, "job.json").write_text(job.model_dump_json(by_alias=True))
        count = job.parallel.ranks
        supervise(_command(count, scratch), environment(count), count, listener, partial(log.debug, "ranks: %s"))


def supervise(command: list[str], variables: dict[str, str], count: int, listener: JobListener, echo: Echo) -> None:
    """Run a torchrun command of `count` ranks to its end. `echo` gets each line that is not an event."""
    process = subprocess.Popen(
        command,
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        start_new_session=True,  # a signal to our process group must not cut a save short
    )
    ranks = _Ranks(process, count, listener, echo)
    try:
        with on_signals(ranks.ask_to_stop):
            ranks.follow()
    finally:
        ranks.end()
    ranks.raise_first_cause()


def _command(ranks: int, scratch: str) -> list[str]:
    # The ranks meet through files, because torch's TCP store listens on every interface whatever address it is given.
    return [
        *(sys.executable, "-P", "-m", "lakemill_training.launch.torchrun", "--nnodes=1", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={scratch}/agent"),
        *("--local-addr=127.0.0.1", f"--log-dir={scratch}/logs", "--max-restarts=0", "--no-python"),
        *(sys.executable, "-P", "-m", "lakemill_training.launch.rank"),
        *(f"{scratch}/job.json", f"--meet=file://{scratch}/ranks", "--lifeline"),
    ]


@contextmanager
def on_signals(handler: Callable[[], None]) -> Iterator[None]:
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: handler()) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class _Ranks:
    """Follows the ranks' output, and works out how they ended."""

    def __init__(self, torchrun: subprocess.Popen[bytes], count: int, listener: JobListener, echo: Echo) -> None:
        assert torchrun.stdin and torchrun.stdout
        self._echo = echo
        self._torchrun, self._lifeline, self._count, self._listener = torchrun, torchrun.stdin, count, listener
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=(torchrun.stdout,), daemon=True)
        self._reader.start()
        self._output: deque[str] = deque(maxlen=1000)
        self._pids: dict[int, int] = {}
        self._endings: dict[int, RankEvent] = {}  # in the order of their arrival
        self._vanished: list[int] = []
        self._stops: list[float] = []

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe, open(pipe.fileno(), errors="replace", closefd=False) as lines:
            for line in lines:
                self._lines.put(line.rstrip("\n"))

    def ask_to_stop(self) -> None:
        self._stops.append(time.monotonic())
        with suppress(OSError):
            self._lifeline.write(b"s")

    @property
    def _abandoned(self) -> bool:
        """Whether to stop without saving. Signals within a second count as one, as a supervisor may send two."""
        nothing_to_save = not self._pids
        return bool(self._stops) and (nothing_to_save or self._stops[-1] - self._stops[0] > 1)

    def _dead(self) -> list[int]:
        return [rank for rank, pid in self._pids.items() if rank not in self._endings and not _is_alive(pid)]

    def follow(self) -> None:
        """Relay the ranks' output until every rank has ended, or one has failed."""
        announced = False
        while len(self._endings) < self._count and not self._abandoned:
            if self._stops and not announced:
                announced = True
                log.warning("Saving a checkpoint before stopping. Interrupt again to stop at once.")
            self._drain(0.2)
            failed = any(event.number for event in self._endings.values())
            if failed or self._dead() or self._torchrun.poll() is not None:
                self._drain(_GRACE_SECONDS)
                dead = self._dead()
                self._drain(0.1)  # their last lines may still have been on the way
                self._vanished = [rank for rank in dead if rank not in self._endings]
                return

    def _drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with suppress(queue.Empty):
            while len(self._endings) < self._count:
                self._take(self._lines.get(timeout=max(0, deadline - time.monotonic())))

    def _take(self, line: str) -> None:
        event = RankEvent.parse(line)
        if event is None:
            self._echo(line)
            self._output.append(line)
        elif event.kind == "started":
            self._pids[event.rank] = event.number
        elif event.kind == "ended":
            self._endings[event.rank] = event
        elif event.kind == "metrics":
            self._listener.metrics(event.number, event.values)
        elif event.kind == "checkpoint":
            self._listener.checkpoint(event.number, event.text)
        else:
            self._listener.note(event.text)

    def end(self) -> None:
        """End torchrun and every rank that still runs."""
        self._lifeline.close()
        if len(self._endings) < self._count:
            with suppress(subprocess.TimeoutExpired):  # torchrun says which signal ended a rank
                self._torchrun.wait(_EXIT_SECONDS)
        for pid in self._pids.values():
            with suppress(psutil.Error):
                if (rank := psutil.Process(pid)).ppid() == self._torchrun.pid:
                    rank.kill()
        self._torchrun.kill()
        self._torchrun.wait()
        self._reader.join(_EXIT_SECONDS)
        self._drain(0)

    def raise_first_cause(self) -> None:
        failures = [event for event in self._endings.values() if event.number]
        if len(self._endings) == self._count and not failures:
            if self._stops:
                raise Interrupted("Training was told to stop, and saved its last step. Run it again to finish.")
            return
        if self._vanished:
            raise LakemillError(self._describe_death(self._vanished[0]))
        if failures:
            kinds = {kind.exit_status: kind for kind in (UsageError, Interrupted)}
            raise kinds.get(failures[0].number, LakemillError)(failures[0].text)
        if self._stops:
            raise Interrupted("Training was stopped at once. Run it again to go on from its last checkpoint.")
        output = "".join(f"\n  {line}" for line in list(self._output)[-15:])
        raise LakemillError(f"torchrun ended before training did. Run again to resume.{output}")

    def _describe_death(self, rank: int) -> str:
        match = re.search(rf"exitcode *: -(\d+) \(pid: {self._pids[rank]}\)", "\n".join(self._output))
        how = f"was killed by {signal.Signals(int(match[1])).name}" if match else "died"
        hint = ", as happens when memory runs out" if how.endswith("SIGKILL") else ""
        return f"Rank {rank} {how}{hint}. Run again to resume from the last checkpoint."
