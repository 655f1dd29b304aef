"""Leases: one holder at a time for a piece of work, across processes and machines."""

import json
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from types import TracebackType
from typing import Self

import psutil

from lakemill.errors import LakemillError
from lakemill.storage import Location

log = logging.getLogger(__name__)

LIFETIME_SECONDS = 120.0
_FREE = b"null"
_given_up: set[str] = set()  # the tokens of this process's leases whose release could not be written, as on a full disk


class LeaseTaken(LakemillError):
    pass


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
    """A context manager that waits for the lease, and renews it from a thread until the block ends."""

    def __init__(self, file: Location, purpose: str, *, wait: bool = True, lifetime: float = LIFETIME_SECONDS) -> None:
        self._file, self._wait, self._lifetime = file, wait, lifetime
        self._me = Holder(purpose, _machine(), os.getpid(), uuid.uuid4().hex, 0.0)
        self._done = threading.Event()
        self._writing = threading.Lock()
        self._heartbeat = threading.Thread(target=self._beat, name="lease", daemon=True)

    def __enter__(self) -> Self:
        announced = False
        while True:
            stored, other = _read(self._file)
            if other is None or not other.is_alive():
                if self._file.swap(stored, self._claim()):
                    break
            elif not self._wait:
                raise LeaseTaken(f"Cannot start {self._me.purpose} during {other.purpose}. Try again when it ends.")
            elif not announced:
                log.info("Waiting for %s (process %d on %s).", other.purpose, other.pid, other.machine.split()[0])
                announced = True
            time.sleep(0.25)
        self._heartbeat.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._done.set()
        self._heartbeat.join()
        try:
            self._write_if_mine(_FREE)
        except (OSError, LakemillError):  # for other processes it expires
            _given_up.add(self._me.token)

    def confirm(self) -> None:
        """Call before publishing: fails if this process stalled for so long that another took over."""
        if not self._write_if_mine(self._claim()):
            raise LakemillError(f"The lease for {self._me.purpose} expired and another run took over. Run it again.")

    def _claim(self) -> bytes:
        return json.dumps(asdict(replace(self._me, expires=time.time() + self._lifetime))).encode()

    def _write_if_mine(self, data: bytes) -> bool:
        with self._writing:
            stored, holder = _read(self._file)
            return holder is not None and holder.token == self._me.token and self._file.swap(stored, data)

    def _beat(self) -> None:
        while not self._done.wait(self._lifetime / 8):
            try:
                self._write_if_mine(self._claim())
            except (OSError, LakemillError) as error:
                log.warning("Could not renew the lease for %s: %s", self._me.purpose, error)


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
    """Equal for two processes only if a process id means the same to both, which containers may break."""
    namespace = ""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        namespace = f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return f"{socket.gethostname()} {namespace}"
