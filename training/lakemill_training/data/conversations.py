"""Which conversations a run can learn from, and saying what became of the others."""

from collections.abc import Iterator

import numpy as np

from lakemill.config import Config
from lakemill.errors import UsageError
from lakemill.indexed.sidecars import Sidecars
from lakemill.storage.artifacts import ConversationCounts, Tokenized
from lakemill.storage.home import Home


def usable(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Mark the conversations that fit a sequence. One of a single token is one that the template refused."""
    return (lengths > 1) & (lengths <= seq_len)


def count_conversations(home: Home, data: Tokenized) -> dict[str, ConversationCounts]:
    """Count each chat source's conversations, and refuse a source of which none fits."""
    sidecars, seq_len, counts = Sidecars(home), home.config.train.seq_len, {}
    shards = [shard for shard in data.shards if shard.mask_id and shard.split == "train"]
    for source in dict.fromkeys(shard.source for shard in shards):
        lengths = np.concatenate([sidecars.index(shard.prefix).lengths for shard in shards if shard.source == source])
        counts[source] = found = ConversationCounts(
            used=int(usable(lengths, seq_len).sum()),
            too_long=int((lengths > seq_len).sum()),
            longest=int(lengths.max()),
        )
        if found.too_long and not found.used:
            raise UsageError(
                f'Every conversation of source "{source}" is longer than train.seq_len, {seq_len:,}, and none is ever '
                f"cut. Raise train.seq_len: the shortest has {lengths[lengths > 1].min():,} tokens, and the longest "
                f"{found.longest:,}."
            )
    return counts


def left_out(config: Config, counts: dict[str, ConversationCounts]) -> Iterator[str]:
    for source, each in counts.items():
        if each.too_long:
            yield (
                f'{each.too_long:,} of the {each.used + each.too_long:,} conversations of source "{source}" are longer '
                f"than train.seq_len, {config.train.seq_len:,}, and are left out of training, since none is ever cut. "
                f"The longest has {each.longest:,} tokens."
            )
