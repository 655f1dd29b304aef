"""Where to go on reading a topic, and noticing when messages were lost or the topic was recreated."""

import hashlib
import logging
from dataclasses import dataclass

from kafka.consumer.fetcher import ConsumerRecord

from lakemill.config import Config
from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.storage.hashing import digest
from lakemill_etl.ingestion.ledger import InputProgress, Ledger
from lakemill_etl.streaming.tombstones import missed_deletes
from lakemill_etl.streaming.topic import Bounds, Topic

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadStart:
    """Where reading a topic goes on from."""

    ledger: Ledger  # the stored one, with an input for every partition and its offset the next to read
    bounds: dict[int, Bounds]
    # Set when the topic or the read settings have changed: only stored rows below their input's offset here stay.
    keep_below: dict[str, int] | None = None
    warning: str | None = None  # that deletes may have been missed

    def offset(self, partition: int) -> int:
        return self.ledger.inputs[input_name(self.ledger, partition)].offset


def input_name(ledger: Ledger, partition: int | str) -> str:
    """Name a partition as an input. A recreated topic reuses offsets, so it gets `~EPOCH`, which no topic has."""
    return f"{ledger.place}{f'~{ledger.epoch}' if ledger.epoch > 1 else ''}/{partition}"


def partitions_of(ledger: Ledger) -> dict[int, InputProgress]:
    prefix = input_name(ledger, "")
    return {int(name[len(prefix) :]): item for name, item in ledger.inputs.items() if name.startswith(prefix)}


def message_digest(message: ConsumerRecord) -> str:
    return hashlib.sha256(repr((message.timestamp, message.key, message.value)).encode()).hexdigest()[:16]


def blank_ledger(source: Source) -> Ledger:
    assert source.kafka
    kafka, fields = source.kafka, source.text_field
    newer = {  # these count only when they are set, so that the first release's ledgers still match
        "metadata": source.metadata,
        "where": source.where and [source.where, kafka.keyed],
        "envelope": kafka.envelope == "debezium",
        "schema_registry": kafka.schema_registry is not None,
        "chat": source.kind == "chat",
    }
    settings = [kafka.value, fields[0] if len(fields) == 1 else fields, source.id_field]
    reading = digest(settings + [[name, value] for name, value in newer.items() if value])[:12]
    return Ledger(kind="kafka", place=source.kafka.topic, reading=reading)


def find_start(config: Config, source: Source, topic: Topic, stored: Ledger) -> ReadStart:
    """Compare the stored ledger with the broker to find where to go on, and report lost messages.

    `stored` must have been read before this call, or another consumer's progress would look like a fault.
    """
    bounds, blank = topic.bounds(), blank_ledger(source)
    ledger = stored
    keep_below: dict[str, int] | None = None
    if (stored.kind, stored.place) != (blank.kind, blank.place):
        ledger, keep_below = blank, {} if stored.inputs else None
    last = _last_read(topic, partitions_of(ledger), bounds)
    if evidence := _recreated(partitions_of(ledger), bounds, last):
        problem = f'Topic "{topic.name}" was recreated or truncated: {evidence}.'
        _lost(config, source, problem, "keep the rows read so far and read the topic from its start")
        ledger = ledger.model_copy(update={"epoch": ledger.epoch + 1})
    known = partitions_of(ledger)
    if gaps := [
        f"offsets {item.offset} to {bounds[number].earliest - 1} of partition {number}"
        for number, item in sorted(known.items())
        if item.offset < bounds[number].earliest
    ]:
        problem = f'Topic "{topic.name}" has lost messages that were never read: {"; ".join(gaps)}.'
        _lost(config, source, problem, "go on without them")
    inputs = dict(ledger.inputs)
    for number, (earliest, _) in bounds.items():
        item = known.get(number, InputProgress())
        if ledger.reading != blank.reading or item.offset < earliest:
            item = item.model_copy(update={"offset": earliest, "last": None})
        inputs[input_name(ledger, number)] = item
    if ledger.reading != blank.reading:  # what the broker no longer has cannot be read again, and stays as it was
        keep_below = {name: item.offset for name, item in inputs.items()}
    unread = {
        number: offset
        for number, item in known.items()
        if item.accepted and (offset := max(item.offset, bounds[number].earliest)) < bounds[number].end
    }
    warning = missed_deletes(source, topic, unread, last)
    ledger = ledger.model_copy(update={"inputs": inputs, "reading": blank.reading})
    return ReadStart(ledger, bounds, keep_below, warning)


def is_recreated(topic: Topic, ledger: Ledger, bounds: dict[int, Bounds]) -> bool:
    """Whether the offsets that the ledger has passed hold other messages now."""
    known = partitions_of(ledger)
    return _recreated(known, bounds, _last_read(topic, known, bounds)) is not None


def _last_read(topic: Topic, known: dict[int, InputProgress], bounds: dict[int, Bounds]) -> dict[int, ConsumerRecord]:
    """Fetch the message at the offset that was last read from each partition, where the broker still has one."""
    offsets = {number: item.last[0] for number, item in known.items() if item.last and number in bounds}
    return topic.messages_at(
        {n: offset for n, offset in offsets.items() if bounds[n].earliest <= offset < bounds[n].end}
    )


def _recreated(
    known: dict[int, InputProgress], bounds: dict[int, Bounds], last: dict[int, ConsumerRecord]
) -> str | None:
    for number, item in sorted(known.items()):
        if number not in bounds:
            return f"partition {number} is gone"
        if item.offset > bounds[number].end:
            return f"partition {number} was read up to offset {item.offset}, but now ends at {bounds[number].end}"
    for number, message in last.items():
        if known[number].last != (message.offset, message_digest(message)):
            return f"offset {message.offset} of partition {number} holds another message than the one read there"
    return None


def _lost(config: Config, source: Source, problem: str, consequence: str) -> None:
    assert source.kafka
    if source.kafka.on_data_loss == "stop":
        key = f"sources.{config.sources.index(source)}.kafka.on_data_loss"
        raise UsageError(f"{problem} To {consequence}, run once with --set {key}=continue")
    log.warning("%s Going on, as on_data_loss says.", problem)
