"""Noticing that a reader of a compacted topic is so far behind that deletes may have vanished unread.

Compaction keeps a tombstone only for the topic's `delete.retention.ms`, and leaves no trace of it but a gap in the
offsets, as any replaced message does. So the loss cannot be proved, only the risk.
"""

import time
from collections.abc import Mapping

from kafka.consumer.fetcher import ConsumerRecord

from lakemill.config.sources import Source
from lakemill_etl.streaming.topic import Topic

_DEFAULT_RETENTION_MS = 24 * 3600 * 1000


def missed_deletes(
    source: Source, topic: Topic, unread: Mapping[int, int], last: Mapping[int, ConsumerRecord]
) -> str | None:
    """Word a warning if unread tombstones may have been removed.

    `unread` has the next offset of each partition that has given rows and has more. `last` has the message that was
    last read from each, unless the broker has removed it.
    """
    assert source.kafka
    if not unread or not source.kafka.keyed:
        return None
    settings = topic.settings()
    if settings and "compact" not in settings.get("cleanup.policy", ""):
        return None
    retention = int(settings.get("delete.retention.ms") or _DEFAULT_RETENTION_MS)
    oldest, now, behind = topic.first_messages(unread), time.time() * 1000, []
    for number, offset in sorted(unread.items()):
        first = oldest.get(number)
        # Where the oldest unread message is gone, all that is known is that it came after the last one read.
        witness = first if first and first.offset == offset else last.get(number)
        if witness is None or (witness.key is not None and 0 <= witness.timestamp < now - retention):
            behind.append(str(number))
    if not behind:
        return None
    kind = "is compacted and" if settings else "may be compacted (its settings could not be read), and then by default"
    return (
        f"Deletes may have been missed in partition{'s' * (len(behind) > 1)} {', '.join(behind)} of topic "
        f'"{topic.name}", so deleted documents may stay in training. The topic {kind} keeps a delete for '
        f"{retention / 3_600_000:g} hours, and reading has fallen further behind than that. Ingest more often, as "
        "`lakemill stream` does, or raise the topic's delete.retention.ms. `lakemill erase --doc` removes a key."
    )
