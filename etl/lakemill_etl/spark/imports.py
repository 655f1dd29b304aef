"""Sparing a process the import of pandas, which takes most of a second and which no stage uses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


@contextmanager
def pandas_hidden() -> Iterator[None]:
    """Make `import pandas` fail, for libraries that import it only to see whether it is installed."""
    finder = _NoPandas()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
