"""A Kafka topic as a source."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from lakemill import secrets
from lakemill.config.section import Positive, Section

Text = Annotated[str, Field(min_length=1)]


def _topic(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", value):
        raise ValueError('should be the name of one topic: letters, digits, ".", "_" and "-"')
    return value


def _url(value: str) -> str:
    if not re.fullmatch(r"https?://([^/?#\s]*@)?(\[[0-9A-Fa-f:]+\]|[\w.-]+)(:\d{1,5})?(/[^@,\s]*)?", value):
        secrets.remember(value.partition("://")[2].rpartition("@")[0], "password")  # the error quotes the value
        raise ValueError('should be one http:// or https:// URL; in a password, write "/" as %2F and "#" as %23')
    return value


def _cluster(value: str) -> str:
    if not re.fullmatch(r"arn:aws[a-z-]*:kafka:[a-z0-9-]+:\d{12}:cluster/[\w-]+/[\w-]+", value):
        raise ValueError("should be a cluster's ARN: arn:aws:kafka:REGION:ACCOUNT:cluster/NAME/ID")
    return value


Url = Annotated[str, AfterValidator(_url)]


class OAuth(Section):
    token_url: Url
    """The identity provider's token endpoint, which is asked with the client credentials grant."""
    client_id: Text
    """The client that lakemill logs in as."""
    client_secret: Text | None = None
    """That client's secret."""
    scope: Text | None = None
    """The scope to ask for."""
    extensions: dict[str, str] = {}
    """SASL extensions for the broker, such as Confluent Cloud's `logicalCluster` and `identityPoolId`."""


class Kafka(Section):
    bootstrap_servers: Text | Annotated[list[Text], Field(min_length=1)]
    """The brokers, each as `host:port`. One string may hold several, separated by commas."""
    topic: Annotated[str, AfterValidator(_topic)]
    """The name of one topic."""
    value: Literal["json", "text"] = "json"
    """`json` takes the source's `text_field` from each value, and `text` takes the whole value. Both are UTF-8."""
    envelope: Literal["none", "debezium"] = "none"
    """With `debezium`, each value is a [change event](kafka.md#debezium), and `text_field` names a column."""
    schema_registry: Url | None = None
    """The URL of the [Schema Registry](kafka.md#schema-registry) for Avro and JSON keys and values. It may hold a
    login, as in `https://KEY:SECRET@host`."""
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
    oauth: OAuth | None = None
    """Where the tokens for [SASL/OAUTHBEARER](kafka.md#logging-in) come from."""
    msk_cluster: Annotated[str, AfterValidator(_cluster)] | None = None
    """The ARN of an Amazon MSK cluster, to [log in with IAM](kafka.md#logging-in). `deploy` grants the jobs this
    topic in it."""

    @property
    def uses_msk_iam(self) -> bool:
        return self.msk_cluster is not None or self.client.get("sasl_mechanism") == "AWS_MSK_IAM"

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.envelope == "debezium" and (self.value == "text" or not self.keyed):
            raise ValueError("has envelope: debezium, which needs value: json and keyed: true")
        if self.oauth and self.uses_msk_iam:
            raise ValueError("logs in with both oauth and MSK's IAM; choose one")
        return self

    def consumer_group(self, pipeline: str, source: str) -> str:
        return self.group or f"lakemill.{pipeline}.{source}"
