"""Spark's Python daemon for local mode. It imports what tasks need once, so that each forked worker starts warm."""

import sys


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def main() -> None:
    # Spark puts zipped copies of pyspark first. They hold no bytecode, and every task would rescan them.
    sys.path[:] = [entry for entry in sys.path if not ("pyspark" in entry and entry.endswith((".zip", ".jar")))]

    import pyarrow
    import pyarrow.compute
    import pyarrow.parquet
    from pyspark.daemon import manager

    import lakemill_etl.readers  # noqa: F401

    # pyarrow imports pandas, which takes most of a second, the first time it builds an array, unless it finds none.
    sys.meta_path.insert(0, _NoPandas())
    pyarrow.array([0])
    del sys.meta_path[0]
    manager()


if __name__ == "__main__":
    main()
