"""Reading the samples of a data plan from its shards."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np

from lakemill.indexed.order import Documents, DocumentSpan, SampleOrder
from lakemill.indexed.plan import Part, Stream
from lakemill.indexed.reader import IndexedDataset
from lakemill.storage import Location

Locate = Callable[[str], Location]

_BATCHES_AHEAD = 8


class StoredShard(IndexedDataset):
    """A shard on a local disk or in S3, from where it is fetched once."""

    def __init__(self, prefix: str, locate: Locate, *, mmap: bool = True) -> None:
        self._locate = locate
        super().__init__(prefix, mmap=mmap)

    def _path(self, suffix: str) -> str:
        return str(self._locate(f"{self.prefix}.{suffix}").fetch())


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
        self.documents = Documents(stream.name, stream.weight, lengths)


class Samples:
    """Reads the tokens of samples by their numbers."""

    def __init__(
        self, streams: Sequence[Stream], seq_len: int, seed: int, locate: Locate, *, mmap: bool = True
    ) -> None:
        shard = cache(lambda prefix: StoredShard(prefix, locate, mmap=mmap))
        self._streams = [_OpenStream(stream, shard, locate) for stream in streams]
        self._seq_len = seq_len
        self.order = SampleOrder([stream.documents for stream in self._streams], seq_len, seed)

    def origin(self, span: DocumentSpan) -> tuple[Part, int]:
        """The shard of a span, and its document's number there, which is also its row in the `.ids` file."""
        stream = self._streams[span.stream]
        return stream.parts[stream.part.item(span.document)], stream.number.item(span.document)

    def read(self, samples: Sequence[int], *, once: bool = False) -> np.ndarray:
        """Read token ids, [samples, seq_len + 1]. With `once`, whatever lies past the first epoch reads as -1."""
        batch = np.empty((len(samples), self._seq_len + 1), np.int64)
        for spans in self.order.span_columns(samples):
            stream = self._streams[spans.stream]
            columns = (stream.part[spans.documents], stream.start[spans.documents] + spans.starts, spans.tokens)
            places = zip(*(column.tolist() for column in columns), strict=True)
            ids = np.concatenate([stream.shards[part].read(start, count) for part, start, count in places])
            if once:
                ids = np.where(spans.epochs.repeat(spans.tokens), -1, ids.astype(np.int64))
            batch[spans.rows] = ids.reshape(len(spans.rows), -1)
        return batch

    def read_ahead(self, batches: Iterable[Sequence[int]]) -> Iterator[np.ndarray]:
        """Yield the batches in order, while a thread reads the next few so that a slow disk holds up no step."""
        waiting: deque[Future[np.ndarray]] = deque()
        with ThreadPoolExecutor(1, "read-ahead") as pool:
            for samples in batches:
                waiting.append(pool.submit(self.read, samples))
                if len(waiting) > _BATCHES_AHEAD:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
