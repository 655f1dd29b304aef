"""Running a reader in a process of its own, so that a parser that hangs or crashes costs only its file."""

import faulthandler
import os
import resource
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe

import psutil

from lakemill.storage.local import LocalLocation
from lakemill_etl.readers.compression import parsing
from lakemill_etl.readers.inputs import Copy, InputFile
from lakemill_etl.readers.remarks import Remarks
from lakemill_etl.readers.rows import BadFile, ParsedRow

Reader = Callable[[InputFile], Iterator[ParsedRow]]

_MEMORY_BYTES = 4 << 30  # that a parser may add to what its process starts with
_BATCH_SECONDS = 0.01


def isolated(reader: Reader, file: InputFile) -> Iterator[ParsedRow]:
    stored = file.stored
    if not isinstance(stored, LocalLocation | Copy):  # two processes cannot share a connection to S3
        with stored.open() as stream:
            stored = Copy(stored.name, stream)
    receiver, sender = Pipe(duplex=False)
    if (child := os.fork()) == 0:
        try:
            receiver.close()
            _send_rows(reader, replace(file, stored=stored, remarks=Remarks()), sender)
        finally:
            os._exit(1)
    sender.close()
    last = None
    try:
        with receiver, suppress(EOFError, OSError):  # the process died
            while isinstance(message := receiver.recv(), list):
                yield from message
            last = message
    finally:
        os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not isinstance(last, Remarks):
        raise last or _death(status, file)
    file.remarks.add(last)


def _send_rows(reader: Reader, file: InputFile, sender: Connection) -> None:
    """Send lists of rows, and then the remarks or an error. An alarm ends the process if no row comes in time."""
    _confine()
    batch, due = [], time.monotonic() + _BATCH_SECONDS
    last: Remarks | Exception = file.remarks
    try:
        with parsing("file"):
            signal.setitimer(signal.ITIMER_REAL, file.options.max_parse_seconds)
            for row in reader(file):
                batch.append(row)
                if time.monotonic() > due:
                    signal.setitimer(signal.ITIMER_REAL, 0)  # waiting for the receiver is not the parser's fault
                    sender.send(batch)
                    batch, due = [], time.monotonic() + _BATCH_SECONDS
                    signal.setitimer(signal.ITIMER_REAL, file.options.max_parse_seconds)
    except Exception as error:
        last = error
    signal.setitimer(signal.ITIMER_REAL, 0)
    sender.send(batch)
    sender.send(last)


def _confine() -> None:
    for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)  # which ends the process even inside native code
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the user's text
    with suppress(ValueError):  # a lower limit is in force, or this is macOS
        limit = psutil.Process().memory_info().vms + _MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _death(status: int, file: InputFile) -> BadFile:
    if status == -signal.SIGALRM:
        seconds = file.options.max_parse_seconds
        return BadFile("too_slow", f"its parser gave no row for {seconds:g} s; raise ingest.max_parse_seconds")
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return BadFile("damaged", f"it crashed its parser ({cause}); save it again, or leave it out with exclude")
