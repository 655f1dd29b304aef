"""From a data lake to a registered language model. The names in `__all__` are public; see docs/api.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lakemill.errors import LakemillError, UsageError
    from lakemill.indexed import IndexedDataset, IndexedDatasetWriter
    from lakemill.pipeline.config_file import load_config
    from lakemill.pipeline.runner import run

__all__ = ["IndexedDataset", "IndexedDatasetWriter", "LakemillError", "UsageError", "load_config", "run"]

_HOMES = {
    "IndexedDataset": "lakemill.indexed",
    "IndexedDatasetWriter": "lakemill.indexed",
    "LakemillError": "lakemill.errors",
    "UsageError": "lakemill.errors",
    "load_config": "lakemill.pipeline.config_file",
    "run": "lakemill.pipeline.runner",
}


def __getattr__(name: str) -> Any:
    # Lazy, because every Spark worker and training rank imports this package.
    if name not in _HOMES:
        raise AttributeError(f"module 'lakemill' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
