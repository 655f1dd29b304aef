"""Text as UTF-8 bytes, and where its lines are."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from lakemill_etl.curation.text.compiled import compiled

_NEWLINE, _SPACE, _TAB, _RETURN = b"\n \t\r"


@dataclass(frozen=True)
class Lines:
    """The lines of a batch of documents that are not blank, without the white space at their ends."""

    data: np.ndarray  # uint8: the documents, back to back
    bounds: np.ndarray  # [documents + 1], in `data`
    starts: np.ndarray  # [lines], in `data`
    ends: np.ndarray
    offsets: np.ndarray  # [documents + 1], in lines

    @classmethod
    def of(cls, texts: pa.Array) -> Self:
        data, bounds = utf8_of(texts)
        starts, ends = np.empty((2, len(data) // 2 + len(bounds)), np.int64)  # memory is taken only where it is touched
        offsets = np.zeros(len(bounds), np.int64)
        _split(data, bounds, starts, ends, offsets)
        return cls(data, bounds, starts[: offsets[-1]], ends[: offsets[-1]], offsets)

    @property
    def documents(self) -> np.ndarray:
        """The number of each line's document."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def strings(self) -> pa.Array:
        edges = np.append(np.column_stack([self.starts, self.ends]).ravel(), len(self.data))
        buffers = [None, pa.py_buffer(edges), pa.py_buffer(self.data)]
        with_gaps = pa.Array.from_buffers(pa.large_string(), len(edges) - 1, buffers)
        return with_gaps.take(np.arange(0, len(with_gaps), 2))


def utf8_of(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """View the texts' bytes, back to back, and give where each begins: [texts + 1]."""
    texts = texts.cast(pa.large_string()).fill_null("")
    bounds = np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, 8 * texts.offset)
    data = np.frombuffer(memoryview(texts.buffers()[2] or b"").toreadonly(), np.uint8)
    return data[bounds[0] : bounds[-1]], bounds - bounds[0]


@compiled
def is_space(byte: int) -> bool:
    return byte == _SPACE or _TAB <= byte <= _RETURN


@compiled
def _split(data: np.ndarray, bounds: np.ndarray, starts: np.ndarray, ends: np.ndarray, offsets: np.ndarray) -> None:
    count = 0
    for document in range(len(bounds) - 1):
        index, stop = bounds[document], bounds[document + 1]
        while index < stop:
            if is_space(data[np.uint64(index)]):
                index += 1
                continue
            starts[count] = index
            while index < stop and data[np.uint64(index)] != _NEWLINE:
                index += 1
            end = index
            while is_space(data[end - 1]):
                end -= 1
            ends[count] = end
            count += 1
        offsets[document + 1] = count
