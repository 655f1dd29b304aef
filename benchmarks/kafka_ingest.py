"""Kafka to committed rows, against a bare kafka-python consumer on the same topic: the target is 70%."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from _prose import json_rows
from kafka import KafkaConsumer, TopicPartition

from lakemill_etl.streaming.topic import DEFAULTS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.etl import Pipeline
from support.kafka import Topic

PARTITIONS, MESSAGES_EACH, WORDS = 96, 2000, 300  # 2 KB a message; the mock keeps 5 MB a partition
TOTAL, ROUNDS = PARTITIONS * MESSAGES_EACH, 3


def bare(topic: Topic, **options: object) -> float:
    """Messages a second for a consumer that only counts them."""
    start = time.perf_counter()
    client = {name: tuple(value) for name, value in topic.settings["client"].items()}
    consumer = KafkaConsumer(bootstrap_servers=topic.servers, auto_offset_reset="earliest", **client, **options)
    consumer.assign([TopicPartition(topic.name, number) for number in range(PARTITIONS)])
    count = 0
    while count < TOTAL:
        count += sum(map(len, consumer.poll(200).values()))
    consumer.close()
    return TOTAL / (time.perf_counter() - start)


def ours(topic: Topic) -> float:
    """Messages a second for the whole stage, from a new home to the last commit."""
    with tempfile.TemporaryDirectory() as scratch:
        pipeline = Pipeline(scratch, sources=[{"name": "feed", "kafka": topic.settings}])
        pinned = pipeline.context("ingest_stream").pinned
        start = time.perf_counter()
        assert pipeline.stage("ingest_stream", pinned=pinned).outputs["accepted"] == TOTAL
        return TOTAL / (time.perf_counter() - start)


def main() -> None:
    with Topic(PARTITIONS) as topic:
        for number in range(PARTITIONS):
            topic.send(
                [(number, b"%d-%d" % (number, n), row) for n, row in enumerate(json_rows(MESSAGES_EACH, WORDS, number))]
            )
        rounds = [(bare(topic), bare(topic, **DEFAULTS), ours(topic)) for _ in range(ROUNDS)]
    stock, tuned, landed = map(statistics.median, zip(*rounds, strict=True))
    print(f"bare consumer, default options:    {stock:8,.0f} messages/s")
    print(f"bare consumer, lakemill's options: {tuned:8,.0f} messages/s")
    print(f"lakemill, to committed rows:       {landed:8,.0f} messages/s")
    print(f"{landed / stock:.0%} of the first and {landed / tuned:.0%} of the second (target 70%; medians of {ROUNDS})")


if __name__ == "__main__":
    main()
