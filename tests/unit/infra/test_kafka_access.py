"""What a topic's logins put into the AWS roles, and keep out of stored configs."""

import json
from pathlib import Path

import pytest

from lakemill import secrets
from lakemill.errors import UsageError
from lakemill.orchestration.aws.roles import roles
from lakemill.pipeline.config_file import validate

CLUSTER = "arn:aws:kafka:eu-west-1:123456789012:{}/main/abc-1"
ANY_CLUSTER = "arn:${{AWS::Partition}}:kafka:${{AWS::Region}}:${{AWS::AccountId}}:{}/*/*"


def config(**kafka):
    source = {"name": "feed", "kafka": {"bootstrap_servers": "broker:9098", "topic": "posts", **kafka}}
    return validate({"name": "mill", "home": "s3://bucket/home", "sources": [source]}, Path("/lakemill.yaml"))


def kafka_grants(**kafka):
    return {
        (role, action.removeprefix("kafka-cluster:"), target if isinstance(target, str) else target["Fn::Sub"])
        for role, resource in roles(config(**kafka), [], {}).items()
        for statement in resource["Properties"]["Policies"][0]["PolicyDocument"]["Statement"]
        for action in statement["Action"]
        for target in statement["Resource"]
        if action.startswith("kafka")
    }


@pytest.mark.parametrize(
    ("kafka", "arn"),
    [
        ({"msk_cluster": CLUSTER.format("cluster")}, CLUSTER),
        ({"client": {"sasl_mechanism": "AWS_MSK_IAM"}}, ANY_CLUSTER),
    ],
)
def test_the_jobs_may_read_an_msk_topic_and_mirror_its_offsets_and_no_more(kafka, arn):
    topic, group = arn.format("topic") + "/posts", arn.format("group") + "/lakemill.mill.feed"
    assert kafka_grants(**kafka) == {
        ("JobRole", "Connect", arn.format("cluster")),
        *(("JobRole", action, topic) for action in ("DescribeTopic", "DescribeTopicDynamicConfiguration", "ReadData")),
        *(("JobRole", action, group) for action in ("DescribeGroup", "AlterGroup")),
    }
    assert kafka_grants() == set()


def test_a_registrys_password_and_a_client_secret_are_not_stored_and_come_back_from_the_live_config():
    oauth = {"token_url": "https://login.example/token", "client_id": "mill", "client_secret": "hunter-1"}
    live = config(schema_registry="https://key:hunter%2F2@registry.example", oauth=oauth).plain()
    stored = secrets.hide(live)
    assert "hunter" not in json.dumps(stored) and secrets.restore(stored, live) == live
    validate(secrets.restore(stored, {}), Path("/lakemill.yaml"))  # a stage that needs neither can still run


@pytest.mark.parametrize(
    ("kafka", "message"),
    [
        ({"schema_registry": "https://key:hunter/2@registry.example"}, "%2F"),
        ({"envelope": "debezium", "keyed": False}, "keyed: true"),
        ({"msk_cluster": "main"}, "ARN"),
    ],
)
def test_settings_that_cannot_work_are_refused(kafka, message):
    with pytest.raises(UsageError, match=message) as error:
        config(**kafka)
    assert "hunter" not in str(error.value)
