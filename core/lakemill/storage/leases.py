"""Leases: one holder at a time for a piece of work, across processes and machines."""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from types import TracebackType
from typing import Self

import psutil

from lakemill.errors import LakemillError
from lakemill.storage import Location, fencing
from lakemill.storage.fencing import LeaseLost

log = logging.getLogger(__name__)

LIFETIME_SECONDS = 120.0
POLL_SECONDS = 0.25
_FREE = b"null"
_given_up: set[str] = set()  # the tokens of this process's leases whose release could not be written, as on a full disk

Settle = Callable[[], None]


class LeaseTaken(LakemillError):
    other = "another process"  # the work that is in the way

    @classmethod
    def by(cls, other: "Holder", purpose: str) -> Self:
        error = cls(f"Cannot start {purpose} during {other.purpose}. Try again when it ends.")
        error.other = other.purpose
        return error


@dataclass(frozen=True)
class Holder:
    purpose: str
    machine: str
    pid: int
    token: str
    expires: float

    def is_alive(self) -> bool:
        if time.time() > self.expires or self.token in _given_up:
            return False
        if self.machine != _machine():
            return True
        try:  # on this machine there is no need to wait for the lease to expire
            return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class Lease:
    """A context manager that waits for the lease, and renews it from a thread until the block ends.

    Once another process has taken it over, whatever the block writes or deletes raises LeaseLost: see `fencing`.
    """

    def __init__(
        self, file: Location, purpose: str, *, wait: bool = True, settle: Settle | None = lambda: None
    ) -> None:
        """`settle` is called on taking the lease from a holder that did not release it, or left it `unsettled`.

        With None, that is left to the next holder.
        """
        self.file, self._wait = file, wait
        self._settle = settle
        self.unsettled = False  # set by the holder while a request that it sent to another system may yet take effect
        self._me = Holder(purpose, _machine(), os.getpid(), uuid.uuid4().hex, 0.0)
        self._renewed = 0.0
        self._done = threading.Event()
        self._writing = threading.Lock()
        self._holding = ExitStack()
        self._heartbeat = threading.Thread(target=self._beat, name="lease", daemon=True)

    def __enter__(self) -> Self:
        announced = False
        while True:
            stored, other = _read(self.file)
            if other is None or not other.is_alive():
                if self._claim(stored):
                    break
            elif not self._wait:
                raise LeaseTaken.by(other, self._me.purpose)
            elif not announced:
                log.info("Waiting for %s (process %d on %s).", other.purpose, other.pid, other.machine.split()[0])
                announced = True
            time.sleep(POLL_SECONDS)
        self.unsettled = stored not in (None, _FREE)
        self._heartbeat.start()
        self._holding.enter_context(fencing.holding(self))
        if self.unsettled and self._settle:
            with ExitStack() as on_failure:
                on_failure.push(self)
                self._settle()
                self.unsettled = False
                on_failure.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._holding.close()
        self._done.set()
        self._heartbeat.join()
        try:
            with self._writing, fencing.unfenced():
                stored = self._stored_if_mine()
                if stored is not None:
                    self.file.swap(stored, self._record(expires=0.0) if self.unsettled else _FREE)
        except (OSError, LakemillError):  # for other processes it expires
            _given_up.add(self._me.token)
            return
        if stored is None and isinstance(error, Exception) and not isinstance(error, LeaseLost):
            raise self._lost() from error  # such as a missing file, which the successor had the right to delete

    def confirm(self) -> None:
        """Renew the lease, or raise LeaseLost if this process stalled for so long that another took over."""
        with self._writing:
            stored = self._stored_if_mine()
            if stored is None or not self._claim(stored):
                raise self._lost()

    def check(self) -> None:
        """Raise LeaseLost if another process has taken over. S3 is not asked while nobody has the right to."""
        if self.file.is_local:
            if self._stored_if_mine() is None:
                raise self._lost()
        elif time.time() > self._renewed + LIFETIME_SECONDS / 4:
            self.confirm()

    def _lost(self) -> LeaseLost:
        return LeaseLost(f"The lease for {self._me.purpose} expired and another run took over. Run it again.")

    def _record(self, expires: float) -> bytes:
        return json.dumps(asdict(replace(self._me, expires=expires))).encode()

    def _claim(self, stored: bytes | None) -> bool:
        now = time.time()
        with fencing.unfenced():
            if won := self.file.swap(stored, self._record(now + LIFETIME_SECONDS)):
                self._renewed = now
        return won

    def _stored_if_mine(self) -> bytes | None:
        stored, holder = _read(self.file)
        return stored if holder is not None and holder.token == self._me.token else None

    def _beat(self) -> None:
        while not self._done.wait(LIFETIME_SECONDS / 8):
            try:
                self.confirm()
            except LeaseLost:
                return
            except (OSError, LakemillError) as error:
                log.warning("Could not renew the lease for %s: %s", self._me.purpose, error)


def held_lease(file: Location) -> Lease | None:
    """Return the lease on this file, if this thread holds it."""
    return next((claim for claim in fencing.held() if isinstance(claim, Lease) and claim.file == file), None)


def confirm_held() -> None:
    """Raise LeaseLost unless every lease that this thread took is still its own, whatever the clocks say."""
    for claim in fencing.held():
        if isinstance(claim, Lease) and not claim.file.is_local:
            claim.confirm()
        else:
            claim.check()


def live_holder(file: Location) -> Holder | None:
    holder = _read(file)[1]
    return holder if holder and holder.is_alive() else None


def _read(file: Location) -> tuple[bytes | None, Holder | None]:
    try:
        stored = file.read_bytes()
    except FileNotFoundError:
        return None, None
    try:
        return stored, Holder(**json.loads(stored))
    except (ValueError, TypeError):  # released, or damaged
        return stored, None


def _machine() -> str:
    """Name this machine so that two processes agree only if they share process ids, as containers may not."""
    namespace = ""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        namespace = f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return f"{socket.gethostname()} {namespace}"
