"""Keeping a process that has lost its lease from changing what is stored.

Code that holds a lease need not check it: every `Location` does, as it writes or deletes. On a disk, the check and the
change happen under the lock that a takeover needs too. In S3, a write is conditional on what the object held before
the check.
"""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from lakemill.errors import LakemillError
from lakemill.storage.location import Location

log = logging.getLogger(__name__)

LOCK_WARNING_SECONDS, LOCK_TIMEOUT_SECONDS = 5.0, 60.0
_RACES = 10


class LeaseLost(LakemillError):
    """Another process has taken over this one's work."""


class Claim(Protocol):
    """A right to change things, which another process can take away by changing `file`."""

    @property
    def file(self) -> Location: ...

    def check(self) -> None:
        """Raise LeaseLost if it has been taken away."""


@dataclass(frozen=True)
class Permit:
    """The claim of a process that holds no lease, such as a training rank. It lasts while `file` holds `token`."""

    file: Location
    token: str

    def check(self) -> None:
        with suppress(FileNotFoundError):
            if self.file.read_json() == self.token:
                return
        raise LeaseLost(f"Another attempt has taken over the work in {self.file.uri.rpartition('/')[0]}.")


_held: ContextVar[tuple[Claim, ...]] = ContextVar("claims", default=())
os.register_at_fork(after_in_child=lambda: _held.set(()))


def held() -> tuple[Claim, ...]:
    """List this thread's claims. A new thread has none, unless it runs in a `contextvars.copy_context()`."""
    return _held.get()


@contextmanager
def holding(claim: Claim) -> Iterator[None]:
    _held.set((*held(), claim))
    try:
        yield
    finally:
        _held.set(tuple(other for other in held() if other is not claim))


@contextmanager
def unfenced() -> Iterator[None]:
    """Allow changes whatever has been lost, as to remove files that only this process knows of."""
    token = _held.set(())
    try:
        yield
    finally:
        _held.reset(token)


def check() -> None:
    for claim in held():
        claim.check()


@contextmanager
def fenced(*folders: str) -> Iterator[None]:
    """Check the claims, and keep them from being taken, and `folders` locked, during one quick change to a disk."""
    claimed = {os.path.dirname(claim.file.uri) for claim in held() if claim.file.is_local}
    with ExitStack() as locks:
        for folder in sorted({os.path.realpath(folder) for folder in (*claimed, *folders)}):
            with suppress(FileNotFoundError):  # the claim has gone with its folder
                locks.enter_context(_locked(os.path.join(folder, ".lock")))
        check()
        yield


def overwrite(file: Location, data: bytes) -> None:
    """Write by compare-and-swap, so that a write that stalls after its check cannot undo a successor's."""
    for _ in range(_RACES):
        try:
            before = file.read_bytes()
        except FileNotFoundError:
            before = None
        if file.swap(before, data):
            return
    raise LakemillError(f"{file} changed {_RACES} times while it was being written. Stop what else writes it.")


@contextmanager
def _locked(path: str) -> Iterator[None]:
    lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _wait_for(lock, path)
        with suppress(OSError):  # the disk may be full
            os.pwrite(lock, b"%-10d" % os.getpid(), 0)
        yield
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # by hand: a process forked meanwhile would otherwise keep the lock alive
        os.close(lock)


def _wait_for(lock: int, path: str) -> None:
    started, warned = time.monotonic(), False
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        waited = time.monotonic() - started
        if waited > LOCK_WARNING_SECONDS:
            holder = f"Process {os.pread(lock, 10, 0).decode(errors='replace').strip() or '?'}"
            problem = f"{holder} has kept {path} locked for {waited:.0f} s. If it is stopped, continue it or end it."
            if waited > LOCK_TIMEOUT_SECONDS:
                raise LakemillError(f"{problem} Then run again.")
            if not warned:
                log.warning("%s", problem)
                warned = True
        time.sleep(min(0.001 + waited / 10, 0.05))
