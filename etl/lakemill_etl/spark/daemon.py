"""Spark's Python daemon for local mode. It imports what tasks need once, so that each forked worker starts warm."""

import gc
import sys

from lakemill_etl.spark.imports import pandas_hidden


def main() -> None:
    gc.set_threshold(100_000)  # imports make many objects and no garbage
    # Spark puts zipped copies of pyspark first. They hold no bytecode, and every task would rescan them.
    sys.path[:] = [entry for entry in sys.path if not ("pyspark" in entry and entry.endswith((".zip", ".jar")))]

    import pyarrow
    import pyarrow.compute
    import pyarrow.parquet
    from pyspark.daemon import manager

    import lakemill_etl.readers  # noqa: F401

    with pandas_hidden():
        pyarrow.array([0])  # pyarrow looks for pandas when it builds its first array
    gc.freeze()
    manager()


if __name__ == "__main__":
    main()
