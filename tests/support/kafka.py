"""A broker for tests: the one named by LAKEMILL_TEST_KAFKA, or else librdkafka's mock cluster on loopback."""

import ctypes
import os
import socket
import struct
import time
import uuid

import confluent_kafka
import crc32c
import psutil
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

_POINTER = ctypes.c_void_p
_RECORD = b"\0\0\0" + b"\x08" + struct.pack(">hh", 0, 1) + b"\x0c" + struct.pack(">hi", 0, 0) + b"\0"
# A control batch of one record, from its attributes on: what its checksum covers.
COMMIT_MARKER = struct.pack(">hiqqqhii", 0x30, 0, 0, 0, 1, 0, -1, 1) + bytes([2 * len(_RECORD)]) + _RECORD


def _librdkafka():
    """The copy inside the confluent-kafka wheel, whose Python binding leaves out the mock's controls."""
    assert confluent_kafka.libversion()
    library = ctypes.CDLL(next(each.path for each in psutil.Process().memory_maps() if "librdkafka" in each.path))
    for name in ("conf_new", "new", "mock_cluster_new"):
        getattr(library, f"rd_kafka_{name}").restype = _POINTER
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    return library


class MockCluster:
    """It speaks Kafka's protocol over TCP, keeps about 5 MB a partition, and has no admin API."""

    def __init__(self, topic, partitions):
        self._library = library = _librdkafka()
        settings = _POINTER(library.rd_kafka_conf_new())
        library.rd_kafka_conf_set(settings, b"log_level", b"0", None, 0)
        self._client = _POINTER(library.rd_kafka_new(0, settings, None, 0))
        self._cluster = _POINTER(library.rd_kafka_mock_cluster_new(self._client, 1))
        self.servers = library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()
        library.rd_kafka_mock_topic_create(self._cluster, topic.encode(), partitions, 1)

    def go_down(self):
        self._library.rd_kafka_mock_broker_set_down(self._cluster, 1)

    def advertise(self, port):
        self._library.rd_kafka_mock_broker_set_host_port(self._cluster, 1, b"127.0.0.1", port)

    def close(self):
        self._library.rd_kafka_mock_cluster_destroy(self._cluster)
        self._library.rd_kafka_destroy(self._client)


class Topic:
    """A new topic. On the mock, recreating it or adding a partition changes `settings`, as it moves to a new port."""

    def __init__(self, partitions=2, *, mock=False):
        self.name, self.partitions = f"lakemill-test-{uuid.uuid4().hex[:8]}", partitions
        self._real = None if mock else os.environ.get("LAKEMILL_TEST_KAFKA")
        self.settings = {"topic": self.name, "client": {} if self._real else {"api_version": [2, 3]}}
        self._sent = []
        self._create()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._delete()

    def send(self, messages, hours_ago=0, **options):
        """Each message is (partition, key, value)."""
        self._produce([(*message, int((time.time() - hours_ago * 3600) * 1000)) for message in messages], **options)

    def recreate(self):
        self._delete()
        self._sent = []
        self._create()

    def add_partition(self):
        self.partitions += 1
        if self._real:
            return self._admin(lambda admin: admin.create_partitions([NewPartitions(self.name, self.partitions)]))
        sent = self._sent
        self.recreate()
        return self._produce(sent)

    def expire(self, partition, below):
        """Make the broker forget a partition's messages below an offset, and return the earliest offset left."""
        if self._real:
            self._admin(lambda admin: admin.delete_records([TopicPartition(self.name, partition, below)]))
        while (earliest := self.watermarks(partition)[0]) < below:
            self.send([(partition, None, b'{"text": "%s"}' % (b"padding " * 30_000))])
        return earliest

    def send_in_transaction(self, partition, value):
        """A message and then a commit marker, which takes an offset and is no message."""
        if self._real:
            producer = Producer({"bootstrap.servers": self._real, "transactional.id": self.name})
            producer.init_transactions()
            producer.begin_transaction()
            producer.produce(self.name, value, partition=partition)
            producer.commit_transaction()
        else:
            self.send([(partition, None, value)])
            self._write_commit_marker(partition)

    def watermarks(self, partition):
        return self._ask(
            "unused", lambda client: client.get_watermark_offsets(TopicPartition(self.name, partition), 20)
        )

    def group_offsets(self, group):
        partitions = [TopicPartition(self.name, number) for number in range(self.partitions)]
        return self._ask(group, lambda client: [each.offset for each in client.committed(partitions, 20)])

    def _create(self):
        self.mock = None if self._real else MockCluster(self.name, self.partitions)
        self.servers = self.settings["bootstrap_servers"] = self._real or self.mock.servers
        if self._real:
            self._admin(lambda admin: admin.create_topics([NewTopic(self.name, self.partitions)]))

    def _delete(self):
        self.mock.close() if self.mock else self._admin(lambda admin: admin.delete_topics([self.name]))

    def _admin(self, request):
        admin = AdminClient({"bootstrap.servers": self._real})
        for answer in request(admin).values():
            answer.result(30)
        time.sleep(1)  # for the other brokers to hear of it

    def _ask(self, group, question):
        client = Consumer({"bootstrap.servers": self.servers, "group.id": group})
        try:
            return question(client)
        finally:
            client.close()

    def _produce(self, messages, compression="none", linger=100):
        producer = Producer({"bootstrap.servers": self.servers, "compression.type": compression, "linger.ms": linger})
        for partition, key, value, timestamp in messages:
            producer.produce(self.name, value, key, partition, timestamp=timestamp)
        assert producer.flush(60) == 0
        self._sent += messages

    def _write_commit_marker(self, partition):
        """The mock writes no markers, but stores any batch that it is sent. This is a Produce request, version 3."""
        batch = struct.pack(">qiibI", 0, len(COMMIT_MARKER) + 9, 0, 2, crc32c.crc32c(COMMIT_MARKER)) + COMMIT_MARKER
        request = struct.pack(">hhihhhiih", 0, 3, 1, -1, -1, 1, 5000, 1, len(self.name)) + self.name.encode()
        request += struct.pack(">iii", 1, partition, len(batch)) + batch
        host, port = self.servers.split(":")
        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(struct.pack(">i", len(request)) + request)
            connection.recv(1000)
