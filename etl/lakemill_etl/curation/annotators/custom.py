"""Users' own filters: functions from an Arrow array of texts to one boolean each, true to keep.

A filter with a second parameter, `metadata`, is also given a list with a dict for each text.
"""

import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
import pyarrow as pa

from lakemill.errors import UsageError
from lakemill.storage.hashing import digest, file_digest
from lakemill_etl.curation.annotators.annotator import Annotator, Batch, Columns, Failures, marked
from lakemill_etl.readers.metadata import decoded


@dataclass(eq=False)
class CustomFilter(Annotator):
    module: str  # an import path, or a file's path
    name: str
    source: str | None  # a file's code, which travels to the executors so that they need not see the file
    code_id: str  # changes with the module's code
    takes_metadata: bool = False
    on_demand = True

    @classmethod
    def load(cls, path: str) -> Self:
        module, _, name = path.rpartition(":")
        try:
            source = Path(module).read_text(encoding="utf-8") if module.endswith(".py") else None
            function = _function(module, name, source)
            file = getattr(sys.modules.get(module), "__file__", None)
        except Exception as error:
            raise UsageError(
                f"Cannot load {path}, of curate.custom_filters ({type(error).__name__}: {error}). Name a function "
                "in an installed module or in a file beside the config."
            ) from None
        if not callable(function):
            raise UsageError(f"{path}, of curate.custom_filters, is not a function. Name one.")
        code_id = digest([name, source or [module, file and file_digest(file)]])
        return cls(module, name, source, code_id, _metadata_parameter(function) is not None)

    @property
    def reads_metadata(self) -> bool:
        return self.takes_metadata

    def identity(self) -> Any:
        return self.code_id

    def annotate(self, batch: Batch) -> Columns:
        return {"dropped": self.drops(batch.texts, batch.metadata)}

    def failures(self, columns: pa.Table) -> Failures:
        return {f"custom_{self.name}": marked(columns["dropped"])}

    def drops(self, texts: pa.Array, metadata: pa.Array | pa.ChunkedArray | None = None) -> np.ndarray:
        given = "a pyarrow array of strings" + ", and a list of dicts" * self.reads_metadata
        try:
            function = _function(self.module, self.name, self.source)
            if parameter := _metadata_parameter(function):
                values = list(map(decoded, [None] * len(texts) if metadata is None else metadata.to_pylist()))
                by_name = parameter.kind != parameter.POSITIONAL_ONLY
                answer = function(texts, **{parameter.name: values}) if by_name else function(texts, values)
            else:
                answer = function(texts)
            keep = np.asarray(answer)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise UsageError(
                f"The filter {self.name} failed at {frame.filename}:{frame.lineno} with {type(error).__name__}: "
                f"{str(error)[:200]}. It is given {given}. Correct it, or curate.custom_filters."
            ) from None
        if keep.dtype != bool or keep.shape != (len(texts),):
            raise UsageError(
                f"The filter {self.name} was given {len(texts):,} texts and returned {keep.size:,} values of type "
                f"{keep.dtype}. Make it return one boolean for each text, true to keep it."
            )
        return ~keep


def _metadata_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    """Find the parameter after the first that is named `metadata`, or else a second one that needs a value."""
    with suppress(ValueError):  # compiled functions may have no signature
        later = list(inspect.signature(function).parameters.values())[1:]
        later = [each for each in later if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        named = [each for each in later if each.name == "metadata"]
        return next(iter(named or [each for each in later[:1] if each.default is each.empty]), None)
    return None


@cache
def _function(module: str, name: str, source: str | None) -> Callable[..., Any]:
    if source is None:
        return getattr(import_module(module), name)
    loaded = ModuleType(f"{Path(module).stem}_{digest(source)[:8]}")
    loaded.__file__ = module
    sys.modules[loaded.__name__] = loaded  # dataclasses look for it there
    exec(compile(source, module, "exec"), loaded.__dict__)
    return getattr(loaded, name)
