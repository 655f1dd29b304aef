"""What `infra deploy` makes of CloudFormation's bad news, which moto never gives."""

from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
from botocore.stub import Stubber

from lakemill.errors import LakemillError, UsageError
from lakemill.orchestration.aws import deploy, template
from lakemill.orchestration.portable import Portable

EXAMPLE = Path(__file__).parents[3] / "infra" / "aws" / "example.yaml"
NAME = {"StackName": "lakemill-handbook"}


@pytest.fixture
def aws(monkeypatch):
    """Stubbed clients, by service. Every answer must be asked for, and the config must not be stored."""
    stubs = {name: Stubber(boto3.client(name)) for name in ("cloudformation", "s3", "glue")}
    monkeypatch.setattr(deploy, "client", lambda _, name: stubs[name].client)
    monkeypatch.setattr(deploy, "locate", lambda *_: pytest.fail("The config of a failed deployment was stored."))
    monkeypatch.setattr(deploy, "uuid", SimpleNamespace(uuid4=lambda: SimpleNamespace(hex="now")))
    monkeypatch.setattr(deploy, "_POLL_SECONDS", 0)
    for stub in stubs.values():
        stub.activate()
    yield SimpleNamespace(**stubs)
    for stub in stubs.values():
        stub.assert_no_pending_responses()


def describe(aws, *statuses):
    for status in statuses:
        if status is None:
            aws.cloudformation.add_client_error("describe_stacks", "ValidationError", "Stack does not exist")
        else:
            stack = NAME | {"CreationTime": datetime.now(), "StackStatus": status}
            aws.cloudformation.add_response("describe_stacks", {"Stacks": [stack]})


def failure(resource, reason, token="lakemill-now"):
    about = {"LogicalResourceId": resource, "ResourceStatus": "CREATE_FAILED", "ResourceStatusReason": reason}
    return NAME | about | {"StackId": "s", "EventId": "e", "Timestamp": datetime.now(), "ClientRequestToken": token}


def test_a_rolled_back_stack_is_replaced_and_a_new_failure_gives_its_own_first_cause(aws):
    describe(aws, "ROLLBACK_COMPLETE")
    aws.cloudformation.add_response("delete_stack", {})
    describe(aws, "DELETE_IN_PROGRESS", None)
    aws.s3.add_client_error("head_bucket", "404")
    aws.glue.add_client_error("get_database", "EntityNotFoundException")
    aws.cloudformation.add_response("create_stack", {"StackId": "s"})
    describe(aws, "CREATE_IN_PROGRESS", "ROLLBACK_IN_PROGRESS", "ROLLBACK_COMPLETE")
    newest_first = [failure("Nat", "Cancelled"), failure("Vpc", "Too many VPCs"), failure("Topic", "Old", "before")]
    aws.cloudformation.add_response("describe_stack_events", {"StackEvents": newest_first})
    with pytest.raises(LakemillError, match=r"lakemill-handbook was not deployed\. Vpc failed: Too many VPCs"):
        deploy.deploy(template.build(Portable.load(EXAMPLE)))


def test_another_accounts_bucket_is_refused_before_anything_is_made(aws):
    describe(aws, None)
    aws.s3.add_client_error("head_bucket", "403")
    with pytest.raises(UsageError, match="example-lakemill belongs to another account"):
        deploy.deploy(template.build(Portable.load(EXAMPLE)))
