"""A stand-in for Spark's context that runs a job's functions in this process, for tests that are not about Spark."""

from contextlib import contextmanager, nullcontext
from unittest import mock


class _Context:
    def parallelize(self, items, count):
        return _Partitions([list(items)[number::count] for number in range(count)])


class _Partitions:
    context = _Context()

    def __init__(self, parts):
        self._parts = [list(part) for part in parts]

    def mapPartitionsWithIndex(self, function):
        return _Partitions(function(number, iter(part)) for number, part in enumerate(self._parts))

    def mapPartitions(self, function):
        return self.mapPartitionsWithIndex(lambda _, part: function(part))

    def partitionBy(self, count, place):
        return _Partitions([item for item in self.collect() if place(item[0]) % count == n] for n in range(count))

    def union(self, other):
        return _Partitions(self._parts + other._parts)

    def persist(self, _):
        return self

    def filter(self, test):
        return self.mapPartitions(lambda part: filter(test, part))

    def values(self):
        return self.mapPartitions(lambda part: (value for _, value in part))

    def collect(self):
        return [item for part in self._parts for item in part]


@contextmanager
def sparkless():
    stand_ins = {
        "spark_context": lambda settings: _Context(),
        "_watched": lambda context, title: nullcontext(),
        "_guarded": lambda function, items: function(items),
    }
    with mock.patch.multiple("lakemill_etl.spark.jobs", **stand_ins):
        yield
