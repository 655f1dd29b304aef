"""A Kafka topic as a source."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from lakemill.config.section import Positive, Section

Text = Annotated[str, Field(min_length=1)]


def _topic(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", value):
        raise ValueError('should be the name of one topic: letters, digits, ".", "_" and "-"')
    return value


class Kafka(Section):
    bootstrap_servers: Text | Annotated[list[Text], Field(min_length=1)]
    """The brokers, each as `host:port`. One string may hold several, separated by commas."""
    topic: Annotated[str, AfterValidator(_topic)]
    """The name of one topic."""
    value: Literal["json", "text"] = "json"
    """`json` takes the source's `text_field` from each value, and `text` takes the whole value. Both are UTF-8."""
    keyed: bool = True
    """A message replaces the earlier ones with its key. **Set `false` if keys only choose a partition.**"""
    group: Text | None = None
    """The consumer group that offsets are mirrored to, for lag monitors; lakemill never reads it. By default
    `lakemill.PIPELINE.SOURCE`."""
    on_data_loss: Literal["stop", "continue"] = "stop"
    """What to do when [unread messages are gone](kafka.md#lost-messages), or the topic was recreated."""
    timeout_seconds: Positive = 15.0
    """How long a broker may stay silent before that is an error. `stream` asks every 5 seconds."""
    client: dict[str, Any] = {}
    """Options of kafka-python's `KafkaConsumer`. Give files by absolute path. `isolation_level` is `read_committed`
    unless set."""
