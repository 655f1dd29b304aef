"""Reading one topic into the tables. Any number of these may run at once, and any may be killed at any moment."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Self

import pyarrow as pa

from lakemill.config.sources import Source
from lakemill.errors import LakemillError, UsageError
from lakemill.lineage.erasures import Blocklist
from lakemill.storage import fencing
from lakemill.storage.fencing import LeaseLost
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.ingestion.ledger import Ledger
from lakemill_etl.ingestion.outcome import Tally, check_columns, check_field, check_share
from lakemill_etl.readers.rows import MEGABYTE, ReadOptions
from lakemill_etl.streaming.batch import MessageBatch
from lakemill_etl.streaming.earlier_rows import rows_with_keys
from lakemill_etl.streaming.landing import land
from lakemill_etl.streaming.position import find_start, input_name, partitions_of
from lakemill_etl.streaming.topic import PositionLost, Topic
from lakemill_etl.streaming.values import MessageReader
from lakemill_etl.tables.parts import below
from lakemill_etl.tables.store import Tables

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKS = 5.0  # of the broker's health and the topic's partitions
_NO_END = 1 << 63


class Ingester:
    def __init__(self, tables: Tables, source: Source) -> None:
        assert source.kafka
        self._tables, self._config, self._source, self._kafka = tables, tables.home.config, source, source.kafka
        self._reader = MessageReader(source, ReadOptions.of(source, self._config.ingest))
        self._resources = ExitStack()
        self._landing: tuple[MessageBatch, Future[tuple[str | None, Ledger] | None]] | None = None
        self._group: Topic | None = None
        self._ends: Mapping[int, int] | None = None
        self._settled = False  # the stored ledger has had this source's topic and settings
        self._mirror_failed = False
        self._on_commit: Callable[[Tally], None] = lambda tally: None
        self.tally = Tally()  # of the rows that this ingester committed
        self.changed = False
        self.warnings: list[str] = []
        self._may_miss_deletes = False
        self._columns_checked: set[str] = set()

    def __enter__(self) -> Self:
        self._topic = self._resources.enter_context(Topic(self._source))
        self._lander = self._resources.enter_context(ThreadPoolExecutor(1))
        gc.freeze()  # otherwise each poll's garbage makes the collector walk every imported module again
        self._resources.callback(gc.unfreeze)
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def catch_up(self, ends: Mapping[int, int], report: Callable[[int], None] = lambda count: None) -> None:
        """Read and commit each partition's messages up to its offset in `ends`."""
        self._ends = ends
        self._restart()
        while self._is_behind() or not self._commit():
            self._step()
            if time.monotonic() - self._progressed > self._kafka.timeout_seconds:
                self._commit()
                raise self._topic.failure(TimeoutError())
            tallies = [self.tally, self._batch.tally, *([self._landing[0].tally] if self._landing else [])]
            report(sum(tally.read for tally in tallies))
        self._mirror(self._start.ledger)

    def follow(self, stop: threading.Event, committed: Callable[[Tally], None]) -> None:
        """Read until `stop` is set, and then commit what has been read."""
        self._on_commit = committed
        self._restart()
        is_new = self._pointer is None
        while not self._commit():  # the source needs a pointer, since an erasure reaches a stream by moving it
            pass
        if is_new:
            self._restart()  # an erasure just before this first commit had no pointer to move
        checked = time.monotonic()
        while not stop.is_set():
            self._step()
            if self._batch.opened and time.monotonic() - self._batch.opened >= self._config.ingest.commit_seconds:
                self._commit()
            if time.monotonic() - checked >= _SECONDS_BETWEEN_CHECKS:
                self._check_broker()
                checked = time.monotonic()
        self._commit()

    def _restart(self) -> None:
        """Drop what is uncommitted, and go on from what the table says."""
        self._read_progress()
        self._start = find_start(self._config, self._source, self._topic, self._stored)
        if self._start.warning and not self._may_miss_deletes:
            self._may_miss_deletes = True
            self._warn(self._start.warning)
        if self._settled and self._start.keep_below is not None:
            raise UsageError(f'Another process now reads source "{self._source.name}" with other settings. Restart.')
        self._settled = self._pointer is not None and self._start.keep_below is None
        self._offsets = {number: self._start.offset(number) for number in self._start.bounds}
        self._stops = {
            number: _NO_END if self._ends is None else min(self._ends.get(number, 0), end)
            for number, (_, end) in self._start.bounds.items()
        }
        self._batch = MessageBatch(self._reader, self._blocklist)
        self._topic.seek({number: offset for number, offset in self._offsets.items() if offset < self._stops[number]})
        self._progressed = time.monotonic()

    def _read_progress(self) -> None:
        while True:
            with suppress(LeaseLost), ledgers.writers_lease(self._tables):
                raw = self._tables.load("raw")
                self._pointer = ledgers.pointer(raw, self._source.name)
                self._stored = ledgers.read_ledger(self._tables, raw, self._source.name)
                ledgers.settle_rejects(self._tables, self._source.name)
                self._blocklist = Blocklist.read(self._tables.home, self._source.name)  # an erasure moves the pointer
                return
            fencing.check()  # a stream goes on after a stall, but a stage that has been taken over does not

    def _is_behind(self) -> bool:
        return any(offset < self._stops[number] for number, offset in self._offsets.items())

    def _step(self) -> None:
        """Poll once, and commit if the batch is full."""
        before = dict(self._offsets)
        try:
            self._read()
        except PositionLost:
            if self._commit():
                self._restart()
        if self._batch.size >= self._config.ingest.commit_megabytes * MEGABYTE:
            self._commit(wait=False)
        elif self._landing and self._landing[1].done():
            self._await_landing()
        if self._offsets != before:
            self._progressed = time.monotonic()

    def _read(self) -> None:
        polled = self._topic.poll()
        for number, messages in polled.items():
            stop = self._stops[number]
            wanted = messages if messages[-1].offset < stop else [each for each in messages if each.offset < stop]
            self._batch.add(input_name(self._start.ledger, number), wanted)
            self._offsets[number] = min(messages[-1].offset + 1, stop)
        for number, stop in self._stops.items():
            if not polled and self._offsets[number] < stop:
                self._offsets[number] = min(self._topic.position(number) or self._offsets[number], stop)
            if number in polled and self._offsets[number] >= stop:
                self._topic.pause(number)

    def _check_broker(self) -> None:
        try:
            bounds = self._topic.bounds()
        except LakemillError:
            self._commit()
            raise
        if bounds.keys() != self._offsets.keys() and self._commit():
            self._restart()

    def _commit(self, *, wait: bool = True) -> bool:
        """Commit the batch. If another consumer got there first, restart from its offsets and return False."""
        if not self._await_landing():
            return False
        start, batch = self._start, self._batch
        offsets = {input_name(start.ledger, number): offset for number, offset in self._offsets.items()}
        if start.ledger == self._stored and all(start.ledger.inputs[name].offset == offsets[name] for name in offsets):
            return True
        batch.complete(self._stored_rows)
        self._check(batch)
        # In another thread, since compressing takes about as long as reading the next batch.
        commit = partial(land, self._tables, self._source.name, self._pointer, start, batch, offsets)
        landing = self._lander.submit(copy_context().run, commit)  # the context holds the stage's lease
        self._landing, self._batch = (batch, landing), MessageBatch(self._reader, self._blocklist)
        return self._await_landing() if wait else True

    def _await_landing(self) -> bool:
        if self._landing is None:
            return True
        (batch, landing), self._landing = self._landing, None
        if (landed := landing.result()) is None:
            self._restart()
            return False
        self._pointer, self._stored = landed
        self.tally.add(batch.tally)
        self.changed |= bool(batch.size) or self._start.keep_below is not None
        self._start, self._settled = replace(self._start, ledger=self._stored, keep_below=None), True
        if self._ends is None:
            self._mirror(self._stored)
        self._on_commit(batch.tally)
        return True

    def _stored_rows(self, keys: Collection[str]) -> list[pa.Table]:
        while True:
            with suppress(LeaseLost), ledgers.writers_lease(self._tables):  # so that no merge deletes a file meanwhile
                parts = self._tables.parts(self._tables.load("raw"))
                own = [part for part in parts if part.partition[0] == self._source.name]
                found, ends = list(rows_with_keys(self._tables, own, keys)), self._start.keep_below
                return found if ends is None else [below(rows, ends) for rows in found]
            fencing.check()

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
            log.warning("%s", warning)

    def _check(self, batch: MessageBatch) -> None:
        for warning in self._reader.warnings:
            self._warn(warning)
        tally, inputs = batch.tally, self._start.ledger.inputs.values() if self._start.keep_below is None else ()
        has_documents = batch.has_documents or any(item.text_bytes for item in inputs)
        check_field(self._config, self._source, tally, ever_found=has_documents)
        found = self._columns_checked.union(*(item.columns for item in inputs))
        self.warnings += check_columns(self._config, self._source, tally, ever_found=found)
        self._columns_checked |= tally.lacking or set()  # so that each is warned of once
        if self._ends is not None or not has_documents:  # a burst of bad messages must not stop a running stream
            whole = Tally()
            whole.add(self.tally)
            whole.add(tally)
            check_share(self._config, self._source, whole, has_documents=has_documents)

    def _mirror(self, ledger: Ledger) -> None:
        group = self._kafka.consumer_group(self._config.name, self._source.name)
        try:
            self._group = self._group or self._resources.enter_context(Topic(self._source, group))
            self._group.mirror({number: item.offset for number, item in partitions_of(ledger).items()})
        except LakemillError as error:
            if not self._mirror_failed:
                log.warning('The rows are committed, but consumer group "%s" was not told. %s', group, error)
            self._mirror_failed = True
