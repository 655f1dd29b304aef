"""Writing token shards that Megatron-LM can read."""

import os
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lakemill.errors import UsageError
from lakemill.indexed.format import MEGATRON_DTYPES, serialize

_LONGEST = np.iinfo(np.int32).max


class IndexedDatasetWriter:
    """Writes `prefix`.bin and `prefix`.idx, one sequence a document.

    The files take their names on `close`. A `with` block that ends in an error leaves nothing, and keeps any files
    that were there before.
    """

    def __init__(self, prefix: str | os.PathLike[str], dtype: DTypeLike = np.int32) -> None:
        self.dtype: np.dtype = np.dtype(dtype)
        if self.dtype.kind not in "iu" or self.dtype not in MEGATRON_DTYPES.values():
            raise UsageError(f"Token shards cannot hold {self.dtype}. Use uint8, int8, int16, uint16, int32 or int64.")
        self._paths = [Path(f"{os.fspath(prefix)}.{suffix}") for suffix in ("bin", "idx")]
        self._drafts = [path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in self._paths]
        self._paths[0].parent.mkdir(parents=True, exist_ok=True)
        self._file = self._drafts[0].open("wb")
        self._lengths = bytearray()  # int32

    def add(self, tokens: ArrayLike) -> None:
        """Append one document."""
        tokens = np.asarray(tokens)
        self.add_many(tokens, [tokens.size])

    def add_many(self, flat_tokens: ArrayLike, lengths: ArrayLike) -> None:
        """Append several documents, given back to back."""
        tokens, lengths = np.asarray(flat_tokens), np.asarray(lengths, dtype=np.int64)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise UsageError(f"Tokens must be a flat list of integers, not {tokens.dtype} of shape {tokens.shape}.")
        if lengths.ndim != 1 or lengths.sum() != tokens.size:
            raise UsageError(f"The lengths add up to {lengths.sum():,}, but there are {tokens.size:,} tokens.")
        if lengths.size and not 0 <= lengths.min() <= lengths.max() <= _LONGEST:
            raise UsageError(f"A document's length must be between 0 and {_LONGEST:,} tokens.")
        limits = np.iinfo(self.dtype)
        for extreme in (int(tokens.min()), int(tokens.max())) if tokens.size else ():
            if not limits.min <= extreme <= limits.max:
                raise UsageError(f"Token {extreme} does not fit in {self.dtype}. Use a wider dtype.")
        self._file.write(np.ascontiguousarray(tokens, self.dtype).data)
        self._lengths += lengths.astype("<i4").tobytes()

    def close(self) -> None:
        if self._file.closed:
            return
        try:
            self._file.close()
            self._drafts[1].write_bytes(serialize(self.dtype, np.frombuffer(self._lengths, "<i4")))
            self._paths[1].unlink(missing_ok=True)  # so that a crash cannot pair an old index with new tokens
            for draft, path in zip(self._drafts, self._paths, strict=True):
                draft.replace(path)
        finally:
            self._discard()

    def _discard(self) -> None:
        for draft in self._drafts:
            draft.unlink(missing_ok=True)
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._discard()
