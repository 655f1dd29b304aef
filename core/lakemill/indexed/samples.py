"""Reading the samples of a data plan from its shards."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeVar

import numpy as np

from lakemill.indexed.format import MASK
from lakemill.indexed.mixture import PhasedMixture
from lakemill.indexed.order import SampleOrder
from lakemill.indexed.plan import Part, Stream
from lakemill.indexed.reader import IndexedDataset
from lakemill.indexed.spans import Documents, DocumentSpan, SpanColumns
from lakemill.storage import Location

T = TypeVar("T")

Locate = Callable[[str], Location]

PADDING = -1

_BATCHES_AHEAD = 8


@dataclass(frozen=True)
class Rows:
    """Some samples, with what is known of each of their tokens. Each array is [samples, seq_len + 1]."""

    ids: np.ndarray
    begins: np.ndarray  # it is the sample's first of its document
    counted: np.ndarray  # the loss may count it: it is text, or belongs to an answer
    packed: np.ndarray  # [samples]: the sample holds conversations


class StoredShard(IndexedDataset):
    """A shard on a local disk or in S3, from where it is fetched once."""

    def __init__(self, prefix: str, locate: Locate, *, mmap: bool = True) -> None:
        self._locate = locate
        super().__init__(prefix, mmap=mmap)

    def _path(self, suffix: str) -> str:
        return str(self._locate(f"{self.prefix}.{suffix}").fetch())

    @cached_property
    def mask(self) -> np.ndarray:
        """A flag for each token of a shard of conversations."""
        return np.memmap(self._locate(self.prefix + MASK).fetch(), bool, "r")


class _OpenStream:
    """A stream's documents in one list, part after part."""

    def __init__(self, stream: Stream, shard: Callable[[str], StoredShard], locate: Locate) -> None:
        self.parts = stream.parts
        self.shards = [shard(part.prefix) for part in stream.parts]
        columns = []
        for number, (part, opened) in enumerate(zip(self.parts, self.shards, strict=True)):
            starts, lengths = opened.documents
            chosen = np.load(locate(part.selection).fetch()) if part.selection else np.arange(len(starts))
            columns.append((np.full(len(chosen), number, np.int32), chosen, starts[chosen], lengths[chosen]))
        self.part, self.number, self.start, lengths = map(np.concatenate, zip(*columns, strict=True))
        self.documents = Documents(stream.name, stream.weight, lengths, stream.packed)


class Samples:
    """Reads the tokens of samples by their numbers."""

    def __init__(
        self,
        streams: Sequence[Stream],
        seq_len: int,
        seed: int,
        locate: Locate,
        *,
        mmap: bool = True,
        mixture: PhasedMixture | None = None,
    ) -> None:
        shard = cache(lambda prefix: StoredShard(prefix, locate, mmap=mmap))
        self._streams = [_OpenStream(stream, shard, locate) for stream in streams]
        self._seq_len = seq_len
        self.order = SampleOrder([stream.documents for stream in self._streams], seq_len, seed, mixture)

    def origin(self, span: DocumentSpan) -> tuple[Part, int]:
        """The shard of a span, and its document's number there, which is also its row in the `.ids` file."""
        stream = self._streams[span.stream]
        return stream.parts[stream.part.item(span.document)], stream.number.item(span.document)

    def read(self, samples: Sequence[int], *, once: bool = False) -> np.ndarray:
        """Read token ids, [samples, seq_len + 1]. With `once`, whatever lies past the first epoch reads as PADDING."""
        batch = np.full((len(samples), self._seq_len + 1), PADDING, np.int64)
        for spans in self.order.span_columns(samples):
            self._put(batch, spans, self._ids(spans, once))
        return batch

    def rows(self, samples: Sequence[int], *, once: bool = False) -> Rows:
        """Read as `read` does, with the documents' bounds and the answers' masks."""
        shape = (len(samples), self._seq_len + 1)
        ids, begins, counted = np.full(shape, PADDING, np.int64), np.zeros(shape, bool), np.ones(shape, bool)
        packed = np.zeros(len(samples), bool)
        for spans in self.order.span_columns(samples):
            stream, firsts = self._streams[spans.stream], np.zeros(spans.tokens.sum(), bool)
            firsts[(spans.tokens.cumsum() - spans.tokens)[spans.tokens > 0]] = True
            self._put(ids, spans, self._ids(spans, once))
            self._put(begins, spans, firsts)
            if stream.documents.packed:
                masks = [shard.mask[start : start + count] for shard, start, count in self._places(spans)]
                self._put(counted, spans, np.concatenate(masks))
                packed[spans.rows] = True
        return Rows(ids, begins, counted & (ids != PADDING), packed)

    def _places(self, spans: SpanColumns) -> Iterator[tuple[StoredShard, int, int]]:
        stream = self._streams[spans.stream]
        shards = (stream.shards[part] for part in stream.part[spans.documents].tolist())
        return zip(shards, (stream.start[spans.documents] + spans.starts).tolist(), spans.tokens.tolist(), strict=True)

    def _ids(self, spans: SpanColumns, once: bool) -> np.ndarray:
        ids = np.concatenate([shard.read(start, count) for shard, start, count in self._places(spans)])
        return np.where(spans.epochs.repeat(spans.tokens), PADDING, ids.astype(np.int64)) if once else ids

    @staticmethod
    def _put(batch: np.ndarray, spans: SpanColumns, values: np.ndarray) -> None:
        """Text fills its rows. A row of conversations comes by itself, and may end early."""
        values = values.reshape(len(spans.rows), -1)
        batch[spans.rows, : values.shape[1]] = values


def read_ahead(read: Callable[[int], T], steps: Iterable[int]) -> Iterator[T]:
    """Yield each step's batch in order, while a thread reads the next few so that a slow disk holds up no step."""
    waiting: deque[Future[T]] = deque()
    with ThreadPoolExecutor(1, "read-ahead") as pool:
        for step in steps:
            waiting.append(pool.submit(read, step))
            if len(waiting) > _BATCHES_AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
