"""Reading one topic through kafka-python, with a time limit on every call and errors that name the broker."""

import logging
import re
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from difflib import get_close_matches
from typing import Any, NamedTuple, Self, TypeVar

from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.consumer.fetcher import ConsumerRecord, Fetcher
from kafka.errors import KafkaConfigurationError, LogTruncationError, OffsetOutOfRangeError
from kafka.structs import OffsetAndMetadata

from lakemill import secrets
from lakemill.config.sources import Source
from lakemill.errors import LakemillError, UsageError
from lakemill_etl.streaming.oauth import ClientCredentials

T = TypeVar("T")

DEFAULTS = {
    "client_id": "lakemill",
    "isolation_level": "read_committed",
    "allow_auto_create_topics": False,
    "metadata_max_age_ms": 10_000,  # so that a new partition is seen soon
    "fetch_max_wait_ms": 100,
    "fetch_max_bytes": 4 << 20,  # measurably faster than the default of 50 MB
    "max_poll_records": 5000,
    "metrics_enabled": False,
}
_OURS = {"group_id": None, "enable_auto_commit": False, "auto_offset_reset": "none"}
_SASL_OVER_TLS = {"security_protocol": "SASL_SSL"}
_POLL_MILLISECONDS = 200
_SETTINGS_SECONDS = 5.0  # they only word a warning


def _contains_abort_marker(_: Any, batch: Any) -> bool:
    return bool(batch.is_control_batch and (marker := next(batch, None)) and marker.abort)


# Compaction leaves control batches with no record in them. kafka-python 3.0.13 fails on one at every retry.
Fetcher.PartitionRecords._contains_abort_marker = _contains_abort_marker


class Bounds(NamedTuple):
    earliest: int
    end: int  # the offset that the next committed message will have


class PositionLost(Exception):
    """The broker no longer has the offset that was being read."""


class Topic:
    def __init__(self, source: Source, group: str | None = None) -> None:
        assert source.kafka
        self._source, self._kafka, self.name = source.name, source.kafka, source.kafka.topic
        logging.getLogger("kafka").setLevel(logging.CRITICAL)  # it logs each retry; failures are raised as well
        self._tokens = ClientCredentials(source) if source.kafka.oauth else None
        options = self._options() | {"group_id": group}
        self._settings: dict[str, str] | None = None
        self._consumer = self._call(lambda: KafkaConsumer(**options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(LakemillError):
            self._call(lambda: self._consumer.close(autocommit=False, timeout_ms=1000), seconds=2)

    def bounds(self) -> dict[int, Bounds]:
        def ask() -> dict[int, Bounds]:
            partitions = [self._partition(number) for number in sorted(self._consumer.partitions_for_topic(self.name))]
            if not partitions:
                raise UsageError(
                    f'There is no topic "{self.name}" at {self._servers}, or this client may not see it. '
                    f'Create it, or correct the topic of source "{self._source}".'
                )
            earliest, end = self._consumer.beginning_offsets(partitions), self._consumer.end_offsets(partitions)
            return {each.partition: Bounds(earliest[each], end[each]) for each in partitions}

        return self._call(ask)

    def seek(self, offsets: Mapping[int, int]) -> None:
        """Read these partitions, and no others, from these offsets."""
        self._consumer.assign([self._partition(number) for number in offsets])
        for number, offset in offsets.items():
            self._consumer.seek(self._partition(number), offset)
            self._consumer.resume(self._partition(number))

    def pause(self, partition: int) -> None:
        self._consumer.pause(self._partition(partition))

    def poll(self) -> dict[int, list[ConsumerRecord]]:
        try:
            return {each.partition: found for each, found in self._consumer.poll(_POLL_MILLISECONDS).items()}
        except (OffsetOutOfRangeError, LogTruncationError) as error:
            raise PositionLost from error
        except Exception as error:
            raise self.failure(error) from error

    def position(self, partition: int) -> int | None:
        """Return the next offset to read. It passes gaps that hold no message, such as transaction markers."""
        try:
            return self._consumer.position(self._partition(partition), timeout_ms=_POLL_MILLISECONDS)
        except LogTruncationError as error:
            raise PositionLost from error

    def messages_at(self, offsets: Mapping[int, int]) -> dict[int, ConsumerRecord]:
        """Fetch the message at each partition's offset, except those that compaction has removed."""
        return {number: each for number, each in self.first_messages(offsets).items() if each.offset == offsets[number]}

    def first_messages(self, offsets: Mapping[int, int]) -> dict[int, ConsumerRecord]:
        """Fetch each partition's first message from its offset on, which must be below the partition's end."""
        found: dict[int, ConsumerRecord] = {}
        waiting, deadline = set(offsets), time.monotonic() + self._kafka.timeout_seconds
        self.seek(offsets)
        while waiting:
            for partition, messages in self.poll().items():
                found.setdefault(partition, messages[0])
            for partition in [each for each in waiting if (self.position(each) or 0) > offsets[each]]:
                waiting.remove(partition)
                self.pause(partition)
            if waiting and time.monotonic() > deadline:
                raise self.failure(TimeoutError())
        return found

    def settings(self) -> dict[str, str]:
        """Ask how the topic is cleaned up. The answer is empty if the broker will not say, as without that right."""

        def ask() -> dict[str, str]:
            options = {key: value for key, value in self._options().items() if key in KafkaAdminClient.DEFAULT_CONFIG}
            wanted = ConfigResource(ConfigResourceType.TOPIC, self.name, ["cleanup.policy", "delete.retention.ms"])
            with closing(KafkaAdminClient(**options)) as admin:
                described = admin.describe_configs([wanted], config_filter="all")
            return {key: entry["value"] or "" for key, entry in described["topic"][self.name].items()}

        if self._settings is None:
            self._settings = {}
            with suppress(LakemillError):
                self._settings = self._call(ask, min(self._kafka.timeout_seconds, _SETTINGS_SECONDS))
        return self._settings

    def mirror(self, offsets: Mapping[int, int]) -> None:
        """Commit these offsets to the consumer group, which only lag monitors read."""
        marks = {self._partition(number): OffsetAndMetadata(offset, "", -1) for number, offset in offsets.items()}
        self._call(lambda: self._consumer.commit(marks, timeout_ms=self._kafka.timeout_seconds * 900))

    def failure(self, error: Exception) -> LakemillError:
        if isinstance(error, KafkaConfigurationError | TypeError | ValueError | AssertionError | FileNotFoundError):
            return UsageError(secrets.scrub(f'The kafka.client options of source "{self._source}" are wrong: {error}.'))
        timed_out = "Timeout" in type(error).__name__
        cause = f"no answer within {self._kafka.timeout_seconds:g} seconds" if timed_out else str(error) or repr(error)
        return LakemillError(
            secrets.scrub(
                f'Cannot read topic "{self.name}" from Kafka at {self._servers}: {cause}. Check that the broker is up, '
                f'and the bootstrap_servers and the client\'s security options of source "{self._source}".'
            )
        )

    @property
    def _servers(self) -> str:
        servers = self._kafka.bootstrap_servers
        return servers if isinstance(servers, str) else ",".join(servers)

    def _partition(self, number: int) -> TopicPartition:
        return TopicPartition(self.name, number)

    def _options(self) -> dict[str, Any]:
        client = dict(self._kafka.client)
        reserved = {*_OURS, "bootstrap_servers", "key_deserializer", "value_deserializer"}
        if "sasl_oauth_token_provider" in client or (
            client.get("sasl_mechanism") == "OAUTHBEARER" and not self._tokens
        ):
            raise UsageError(
                f'Source "{self._source}" needs tokens for OAUTHBEARER. In place of sasl_oauth_token_provider, give '
                "kafka.oauth a token_url, a client_id and a client_secret. For Amazon MSK's IAM, set kafka.msk_cluster."
            )
        for name in client:
            if name in reserved or name not in KafkaConsumer.DEFAULT_CONFIG:
                near = get_close_matches(name.replace(".", "_"), KafkaConsumer.DEFAULT_CONFIG.keys() - reserved, 1)
                hint = f'Did you mean "{near[0]}"?' if near and name not in reserved else "Remove it."
                why = "lakemill sets itself" if name in reserved else "kafka-python does not know"
                raise UsageError(f'Source "{self._source}" has the kafka.client option "{name}", which {why}. {hint}')
        if version := client.get("api_version"):  # YAML has no tuples
            client["api_version"] = tuple(int(number) for number in re.findall(r"\d+", str(version)))
        ours = {"bootstrap_servers": self._servers, "bootstrap_timeout_ms": int(self._kafka.timeout_seconds * 900)}
        if self._tokens:
            ours |= _SASL_OVER_TLS | {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": self._tokens}
        elif self._kafka.uses_msk_iam:
            ours |= _SASL_OVER_TLS | {"sasl_mechanism": "AWS_MSK_IAM"}
        return DEFAULTS | ours | client | _OURS

    def _call(self, action: Callable[[], T], seconds: float | None = None) -> T:
        """Run `action` in a thread with a time limit, since several of kafka-python's calls would wait for ever."""
        result: Future[T] = Future()

        def work() -> None:
            try:
                result.set_result(action())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            return result.result(seconds or self._kafka.timeout_seconds)
        except LakemillError:
            raise
        except Exception as error:
            raise self.failure(error) from error
