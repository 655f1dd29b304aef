"""The warning of missed deletes where compaction has already removed messages, which the mock broker never does."""

import time
from types import SimpleNamespace

import pytest

from lakemill.config.sources import Source
from lakemill_etl.streaming.tombstones import missed_deletes


def message(offset, hours_ago):
    return SimpleNamespace(offset=offset, key=b"key", timestamp=(time.time() - hours_ago * 3600) * 1000)


@pytest.mark.parametrize(
    ("next_offset", "last_read_hours_ago", "keyed", "warns"),
    [
        (10, 200, True, False),  # a quiet topic: the oldest unread message is there, and is fresh
        (15, 200, True, True),  # offsets 10 to 14 are gone, and may have been a week old
        (15, 2, True, False),
        (15, None, True, True),  # the last message read is gone too
        (15, 200, False, False),
    ],
)
def test_a_gap_before_the_next_message_is_dated_by_the_last_one_read(next_offset, last_read_hours_ago, keyed, warns):
    source = Source(name="feed", kafka={"bootstrap_servers": "unused", "topic": "t", "keyed": keyed})
    topic = SimpleNamespace(
        name="t", settings=lambda: {"cleanup.policy": "compact"}, first_messages=lambda _: {0: message(next_offset, 1)}
    )
    last = {} if last_read_hours_ago is None else {0: message(9, last_read_hours_ago)}
    assert bool(missed_deletes(source, topic, {0: 10}, last)) == warns
