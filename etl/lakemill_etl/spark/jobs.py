"""Spark jobs made of plain functions. Arrow tables cross a shuffle as opaque blocks, so the JVM decodes no row."""

import base64
import gc
import json
import logging
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import pyarrow as pa

from lakemill.config.sources import Spark
from lakemill.errors import LakemillError, UsageError
from lakemill.progress import Report, progress
from lakemill_etl.spark.session import jvm_output, spark_context

if TYPE_CHECKING:
    from pyspark import RDD, SparkContext

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
Addressed = Iterable[tuple[int, pa.Table]]  # tables, each with the number of the bucket that it goes to
Blocks: TypeAlias = "RDD[tuple[int, bytes]]"  # the same tables, serialized for a shuffle

_RESULT = -1
_FAILURE = re.compile(r"lakemill-failure:([A-Za-z0-9+/=]+)")
_PATIENCE_SECONDS = 60
_frozen_modules = 0


def run_each(settings: Spark, title: str, function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
    """Call `function` on each task, in the executors. Results come back in order, and should be small."""
    if not tasks:
        return []
    context = spark_context(settings)
    with _watched(context, title):
        return context.parallelize(tasks, len(tasks)).mapPartitions(partial(_guarded, partial(map, function))).collect()


class Buckets:
    """Tables regrouped by bucket number, modulo `count`. A second use reads the shuffle's files, not the input."""

    def __init__(self, blocks: Blocks, count: int) -> None:
        self._blocks, self.count = blocks.partitionBy(count, int), count

    @staticmethod
    def scatter(settings: Spark, function: Callable[[T], Addressed], tasks: Sequence[T]) -> Blocks:
        spread = spark_context(settings).parallelize(tasks, max(len(tasks), 1))
        return spread.mapPartitions(partial(_guarded, lambda part: (b for t in part for b in _pack(function(t)))))

    def plus(self, blocks: Blocks) -> "Buckets":
        """Return these buckets with more tables in them. Spark moves only the new ones."""
        return Buckets(self._blocks.union(blocks.partitionBy(self.count, int)), self.count)

    def rescatter(self, function: Callable[[list[pa.Table]], Addressed]) -> Blocks:
        return self._blocks.mapPartitions(partial(_guarded, lambda blocks: _pack(function(_unpack(blocks)))))

    def rescatter_each(self, function: Callable[[int, list[pa.Table]], Addressed]) -> Blocks:
        """As `rescatter`, for a function that needs the bucket's number."""
        return self._each(lambda bucket, tables: _pack(function(bucket, tables)))

    def reduce(self, title: str, function: Callable[[int, list[pa.Table]], R]) -> list[R]:
        with _watched(self._blocks.context, title):
            return self._each(lambda bucket, tables: [function(bucket, tables)]).collect()

    def reduce_and_scatter(
        self, title: str, function: Callable[[int, list[pa.Table]], tuple[R, Addressed]]
    ) -> tuple[list[R], Blocks]:
        """Call `function` on each bucket and collect its small results. Its tables wait on the executors' disks."""
        from pyspark import StorageLevel

        def both(bucket: int, tables: list[pa.Table]) -> Iterator[tuple[int, Any]]:
            result, onward = function(bucket, tables)
            yield _RESULT, result
            yield from _pack(onward)

        stored = self._each(both).persist(StorageLevel.DISK_ONLY)
        with _watched(stored.context, title):
            results = stored.filter(lambda item: item[0] == _RESULT).values().collect()
        return results, stored.filter(lambda item: item[0] != _RESULT)

    def _each(self, function: Callable[[int, list[pa.Table]], Iterable[R]]) -> "RDD[R]":
        return self._blocks.mapPartitionsWithIndex(
            lambda bucket, blocks: _guarded(lambda part: function(bucket, _unpack(part)), blocks)
        )


def _pack(tables: Addressed) -> Iterator[tuple[int, bytes]]:
    for bucket, table in tables:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        yield bucket, sink.getvalue().to_pybytes()


def _unpack(blocks: Iterable[tuple[int, bytes]]) -> list[pa.Table]:
    return [pa.ipc.open_stream(block).read_all() for _, block in blocks]


def _guarded(function: Callable[[Any], Iterable[R]], items: Iterable[Any]) -> Iterator[R]:
    """Call `function` in an executor, and wrap a failure so that the driver can find it in Java's stack trace."""
    try:
        yield from function(items)
    except Exception as error:
        message = str(error) if isinstance(error, LakemillError | OSError) else traceback.format_exc(limit=-4)
        report = json.dumps([isinstance(error, UsageError), message]).encode()
        raise RuntimeError(f"lakemill-failure:{base64.b64encode(report).decode()}") from None
    _freeze_imports()


def _freeze_imports() -> None:
    """Hide imported modules from the garbage collector, which Spark's worker runs after every task."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules:
        _frozen_modules = len(sys.modules)
        gc.freeze()


@contextmanager
def _watched(context: "SparkContext", title: str) -> Iterator[None]:
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    done = threading.Event()
    with progress(title) as report:
        watcher = threading.Thread(target=_watch, args=(context, report, done), daemon=True)
        watcher.start()
        try:
            yield
        except (Py4JError, PySparkException, ConnectionError) as error:
            raise _explain(title, error) from error
        except KeyboardInterrupt:
            with suppress(Exception):
                context.cancelAllJobs()
            raise
        finally:
            done.set()
            watcher.join(5)


def _watch(context: "SparkContext", report: Report, done: threading.Event) -> None:
    deadline: float | None = time.monotonic() + _PATIENCE_SECONDS
    with suppress(Exception):  # the job itself reports a JVM that has gone
        tracker = context.statusTracker()
        while not done.wait(0.5):
            stages = [info for stage in tracker.getActiveStageIds() if (info := tracker.getStageInfo(stage))]
            report(sum(info.numCompletedTasks for info in stages), "tasks", sum(i.numTasks for i in stages) or None)
            if any(info.numActiveTasks or info.numCompletedTasks for info in stages):
                deadline = None
            elif deadline and time.monotonic() > deadline:
                log.warning("%s has given this job no executor yet. Check that its workers are free.", context.master)
                deadline = None


def _explain(title: str, error: Exception) -> LakemillError:
    try:
        text = str(error)
    except Exception:  # describing a Java exception needs the JVM
        text = ""
    if found := _FAILURE.search(text):
        is_usage, message = json.loads(base64.b64decode(found[1]))
        return UsageError(message) if is_usage else LakemillError(f"{title} failed: {message}")
    if absent := re.search(r"No module named '[\w.]+'|Cannot run program \"[^\"]+\"", text):
        return LakemillError(
            f'{title} failed on an executor: {absent[0]}. Install lakemill with the "etl" extra on every worker, and '
            "name that Python in spark.conf as spark.pyspark.python."
        )
    cause = next((line.strip(": ") for line in text.splitlines() if "Exception" in line or "Error" in line), "")
    return LakemillError(
        f"{title} failed in Spark: {cause[:500] or 'the JVM ended'}. Nothing was committed, so run it again; if memory "
        f"ran out, use fewer cores in spark.master or raise spark.driver.memory in spark.conf.\n{jvm_output()}"
    )
