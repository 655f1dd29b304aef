"""The data plan of a training run: all that is needed to work out again which documents each step read."""

from collections import Counter

from lakemill.indexed.order import Mixture
from lakemill.storage.artifacts import Record
from lakemill.storage.hashing import digest

REPLAY = " (replay)"  # ends the name of a stream of documents that the parent model has had


class Part(Record):
    """A shard, or some of its documents."""

    prefix: str
    content_id: str  # as in Shard
    tokens: int  # in the chosen documents
    selection: str | None = None  # a .npy file of the chosen documents' numbers; None for all of them
    selection_id: str = ""


class Stream(Record):
    """Documents that are shuffled together, and their weight in the mixture."""

    name: str  # seeds the stream's shuffle
    source: str
    weight: float
    parts: list[Part]

    @property
    def tokens(self) -> int:
        return sum(part.tokens for part in self.parts)

    @property
    def is_replay(self) -> bool:
        return self.name == self.source + REPLAY


class DataPlan(Record):
    seed: int
    seq_len: int
    global_batch: int
    steps: int
    streams: list[Stream]
    validation: Stream | None = None

    @property
    def content_id(self) -> str:
        """An id that two plans share exactly when each step of both reads the same tokens, wherever the files lie."""
        streams = [
            [stream.name, stream.weight, [[part.content_id, part.selection_id] for part in stream.parts]]
            for stream in self.streams
        ]
        return digest([self.seed, self.seq_len, self.global_batch, streams])

    def samples(self, step: int) -> range:
        """The samples of a step, which counts from 1."""
        return range((step - 1) * self.global_batch, step * self.global_batch)

    def draws(self) -> list[int]:
        """How many samples each stream gives over the whole run."""
        return Mixture([stream.weight for stream in self.streams]).counts(self.steps * self.global_batch)

    def epochs(self) -> dict[str, float]:
        """For each source, the tokens read over the tokens that it has."""
        read: Counter[str] = Counter()
        held: Counter[str] = Counter()
        for stream, draws in zip(self.streams, self.draws(), strict=True):
            read[stream.source] += draws * self.seq_len
            held[stream.source] += stream.tokens
        return {source: read[source] / held[source] for source in held}
