"""Where to go on reading a topic, and noticing when messages were lost or the topic was recreated."""

import hashlib
import logging
from dataclasses import dataclass

from kafka.consumer.fetcher import ConsumerRecord

from lakemill.config import Config
from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.hashing import digest
from lakemill_etl.ingestion.ledger import Input, Ledger
from lakemill_etl.streaming.topic import Bounds, Topic

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    ledger: Ledger  # the stored one, with an input for every partition and its offset the next to read
    bounds: dict[int, Bounds]
    # When the topic or the read settings have changed: stored rows go unless their offset is below their input's here.
    keep_below: dict[str, int] | None = None

    def offset(self, partition: int) -> int:
        return self.ledger.inputs[input_name(self.ledger, partition)].offset


def input_name(ledger: Ledger, partition: int | str) -> str:
    """A recreated topic uses its offsets again, so it gets a name of its own. No topic's name has a tilde."""
    return f"{ledger.place}{f'~{ledger.epoch}' if ledger.epoch > 1 else ''}/{partition}"


def partitions_of(ledger: Ledger) -> dict[int, Input]:
    prefix = input_name(ledger, "")
    return {int(name[len(prefix) :]): item for name, item in ledger.inputs.items() if name.startswith(prefix)}


def fingerprint(message: ConsumerRecord) -> str:
    return hashlib.sha256(repr((message.timestamp, message.key, message.value)).encode()).hexdigest()[:16]


def blank_ledger(source: Source) -> Ledger:
    assert source.kafka
    reading = digest([source.kafka.value, source.text_field, source.id_field])[:12]
    return Ledger(kind="kafka", place=source.kafka.topic, reading=reading)


def find_start(config: Config, source: Source, topic: Topic, stored: Ledger) -> Start:
    """`stored` must have been read before this call, or another consumer's progress would look like a fault."""
    bounds, blank = topic.bounds(), blank_ledger(source)
    ledger = stored
    keep_below: dict[str, int] | None = None
    if (stored.kind, stored.place) != (blank.kind, blank.place):
        ledger, keep_below = blank, {} if stored.inputs else None
    if evidence := _recreated(topic, partitions_of(ledger), bounds):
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
        item = known.get(number, Input())
        if ledger.reading != blank.reading or item.offset < earliest:
            item = item.model_copy(update={"offset": earliest, "last": None})
        inputs[input_name(ledger, number)] = item
    if ledger.reading != blank.reading:  # what the broker no longer has cannot be read again, and stays as it was
        keep_below = {name: item.offset for name, item in inputs.items()}
    return Start(ledger.model_copy(update={"inputs": inputs, "reading": blank.reading}), bounds, keep_below)


def _recreated(topic: Topic, known: dict[int, Input], bounds: dict[int, Bounds]) -> str | None:
    for number, item in sorted(known.items()):
        if number not in bounds:
            return f"partition {number} is gone"
        if item.offset > bounds[number].end:
            return f"partition {number} was read up to offset {item.offset}, but now ends at {bounds[number].end}"
    last = {
        number: item.last for number, item in known.items() if item.last and item.last[0] >= bounds[number].earliest
    }
    for number, message in topic.messages_at({number: offset for number, (offset, _) in last.items()}).items():
        if fingerprint(message) != last[number][1]:
            return f"offset {message.offset} of partition {number} holds another message than the one read there"
    return None


def _lost(config: Config, source: Source, problem: str, consequence: str) -> None:
    assert source.kafka
    if source.kafka.on_data_loss == "stop":
        key = f"sources.{config.sources.index(source)}.kafka.on_data_loss"
        raise UsageError(f"{problem} To {consequence}, run once with --set {key}=continue")
    log.warning("%s Going on, as on_data_loss says.", problem)
