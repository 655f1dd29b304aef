"""Commands in forked processes, each of which can meet one fault at a chosen call to storage or a catalog."""

import copy
import logging
import mmap
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace

import psutil
from pyiceberg.avro import file as avro
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import CommitFailedException, CommitStateUnknownException
from pyiceberg.table.metadata import TableMetadataV2

from lakemill.errors import LakemillError
from lakemill.registry.connection import Connection
from lakemill.storage import leases, local
from lakemill.storage.local import LocalLocation
from lakemill_etl.tables.parts import PartWriter
from lakemill_training.launch.launchers import LocalLauncher

# Shared by all processes: how far the leases' clock has been put forward, and whether anybody waits for a lease.
_shared = memoryview(mmap.mmap(-1, 16)).cast("d")
_SKIPPED, _WAITING = 0, 1
_idle = []  # processes, each with its pipe


@dataclass(frozen=True)
class Fault:
    kind: str  # kill, stall, overlap or lost reply
    point: str
    count: int  # it strikes when the command passes `point` for this time


def let_leases_expire():
    _shared[_SKIPPED] += leases.LIFETIME_SECONDS + 1


def _wait_for_lease(_):
    _shared[_WAITING] = 1
    time.sleep(0.005)


def _train_here(_, job, listener):
    from lakemill_training.engine.loop import train
    from lakemill_training.launch.devices import join

    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    train(job, *join(job, "", listener), listener, lambda: False)


def hasten():
    """Let a stall take no real time, training no process of its own, and a command a fraction of a second."""
    leases.time = SimpleNamespace(time=lambda: time.time() + _shared[_SKIPPED], sleep=_wait_for_lease)
    LocalLauncher.launch = _train_here
    os.fsync = lambda descriptor: None  # processes die here, but never the machine
    # PyIceberg spends most of its time on parsing the same schemas again, and on copying frozen models.
    schemas, readers = {}, {}
    parse, resolve = avro.AvroFileHeader.get_schema, avro.resolve_reader

    def get_schema(header):
        text = header.meta["avro.schema"]
        return schemas[text] if text in schemas else schemas.setdefault(text, parse(header))

    def resolve_reader(*arguments):
        key = (id(arguments[0]), id(arguments[1]), *(tuple(each.items()) for each in arguments[2:]))
        return (readers.get(key) or readers.setdefault(key, (resolve(*arguments), arguments)))[0]

    avro.AvroFileHeader.get_schema, avro.resolve_reader = get_schema, resolve_reader
    TableMetadataV2.__deepcopy__ = lambda metadata, memo=None: copy.copy(metadata)


class _Points:
    """Counts a worker's calls, and strikes at one. It stops only between locks, or else all others would wait."""

    def __init__(self):
        self._unlocked, self._inside = threading.RLock(), threading.local()
        self._install()

    def arm(self, fault, struck):
        self._fault, self._struck, self._counts = fault, struck, Counter()

    def reach(self, point):
        if getattr(self._inside, "lock", False):
            return
        with self._unlocked:
            self._counts[point] += 1
            if self._fault and (point, self._counts[point]) == (self._fault.point, self._fault.count):
                self._struck.touch()
                if self._fault.kind != "lost reply":
                    # To this thread, since one that signals its process can run on into a lock before it stops.
                    signal.raise_signal(signal.SIGKILL if self._fault.kind == "kill" else signal.SIGSTOP)
                elif point == "committed":  # as Glue's client and a REST catalog's report it
                    raise (CommitFailedException, CommitStateUnknownException)[self._fault.count % 2]("lost reply")
                else:
                    raise LakemillError("lost reply")

    def watch(self, owner, name, before=None, after=None, *, whole=False):
        original = getattr(owner, name)

        def watched(*arguments, **options):
            before and self.reach(before)
            with self._unlocked if whole else threading.Lock():
                result = original(*arguments, **options)
            after and self.reach(after)
            return result

        setattr(owner, name, staticmethod(watched) if name == "_write_metadata" else watched)

    def _install(self):
        fenced = local.fenced

        @contextmanager
        def changing(*folders):
            self.reach("change")
            with self._unlocked, fenced(*folders):
                self._inside.lock = True
                try:
                    yield
                finally:
                    self._inside.lock = False

        local.fenced = changing
        checked = leases.Lease.check

        def check(lease):
            was, self._inside.lock = getattr(self._inside, "lock", False), True
            try:
                checked(lease)
            finally:
                self._inside.lock = was

        leases.Lease.check = check
        self.watch(LocalLocation, "write_bytes", after="written")
        self.watch(LocalLocation, "read_bytes", before="read")
        self.watch(LocalLocation, "walk", before="list")
        self.watch(PartWriter, "__exit__", after="part")
        self.watch(SqlCatalog, "load_table", after="loaded", whole=True)
        self.watch(SqlCatalog, "_write_metadata", after="committing")
        self.watch(SqlCatalog, "commit_table", before="commit", after="committed", whole=True)
        self.watch(Connection, "client", before="registry")


def _serve(pipe):
    points = _Points()
    while True:
        command, fault, files = pipe.recv()
        logging.basicConfig(filename=files.with_suffix(".log"), level=logging.INFO, force=True)
        points.arm(fault, files.with_suffix(".struck"))
        try:
            outcome = {"result": command()}
        except LakemillError as error:
            outcome = {"error": str(error)}
            logging.exception("The command failed.")
        except Exception:
            outcome = {"error": traceback.format_exc()}
        pipe.send(outcome)


class Worker:
    """One command, in a process that has finished its last or else in a new one.

    `outcome` has the command's `result` or its `error` once it has ended, and neither if it was killed.
    """

    def __init__(self, command, fault, files):
        self._files, self.outcome, self.stopped = files, None, False
        if not _idle:
            ours, theirs = multiprocessing.Pipe()
            (process := multiprocessing.get_context("fork").Process(target=_serve, args=[theirs], daemon=True)).start()
            _idle.append((process, ours))
        self._process, self._pipe = _idle.pop()
        self._pipe.send((command, fault, files))

    @property
    def struck(self):
        return self._files.with_suffix(".struck").exists()

    @property
    def log(self):
        return self._files.with_suffix(".log").read_text()

    def wait(self, *, or_blocked=False):
        """Wait until it has ended or stopped, or if asked, until some process waits for a lease."""
        deadline, _shared[_WAITING] = time.monotonic() + 180, 0
        while self.outcome is None and not self.stopped and not (or_blocked and _shared[_WAITING]):
            assert time.monotonic() < deadline, f"command {self._files.name} hangs"
            if self._pipe.poll(0.01):
                with suppress(EOFError):
                    self.outcome = self._pipe.recv()
                    _idle.append((self._process, self._pipe))
            if self.outcome is None and not self._process.is_alive():
                assert self._process.exitcode == -signal.SIGKILL and self.struck, self._process.exitcode
                self.outcome = {}
            elif self.outcome is None:
                self.stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED

    def resume(self):
        self.stopped = False
        os.kill(self._process.pid, signal.SIGCONT)

    def end(self):
        if self.outcome is None:
            self._process.kill()
