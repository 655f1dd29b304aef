"""Creating or updating a pipeline's stack, and storing the config that its jobs read."""

import json
import logging
import time
import uuid
from typing import Any

from lakemill.config import Config
from lakemill.errors import LakemillError, UsageError
from lakemill.orchestration.aws.account import aws_errors, client, config_uri, error_code, glue_database, stack_name
from lakemill.orchestration.aws.template import Stack, bucket_name
from lakemill.progress import progress
from lakemill.storage import locate

log = logging.getLogger(__name__)

_POLL_SECONDS = 5
_LONGEST_TEMPLATE = 51_200  # bytes, when it is sent in the request


def deploy(stack: Stack) -> dict[str, str]:
    """Create or update the stack, wait for it, store the jobs' config, and return the stack's outputs."""
    config, name = stack.config, stack_name(stack.config)
    body = json.dumps(stack.template, separators=(",", ":"))
    if len(body) > _LONGEST_TEMPLATE:
        raise UsageError(
            f"The template has {len(body):,} bytes, too many to send. Put the sources under fewer prefixes."
        )
    api, token = client(config, "cloudformation"), f"lakemill-{uuid.uuid4().hex}"
    with aws_errors(f"deploy the stack {name}"):
        found = _wait_until_stable(api, name)
        if found and found["StackStatus"] == "ROLLBACK_COMPLETE":  # it holds nothing, and can only be deleted
            api.delete_stack(StackName=name)
            found = _wait_until_stable(api, name)
        request = {
            "StackName": name,
            "TemplateBody": body,
            "Parameters": _parameters(stack, found),
            "Capabilities": ["CAPABILITY_IAM"],
            "ClientRequestToken": token,
        }
        changed = _update(api, request) if found else bool(api.create_stack(**request))
        found = _wait_until_stable(api, name)
        if found is None or (changed and found["StackStatus"] not in ("CREATE_COMPLETE", "UPDATE_COMPLETE")):
            raise LakemillError(f"The stack {name} was not deployed. {_first_failure(api, name, token)}")
    locate(config_uri(config), config.s3).write_bytes(stack.config_text.encode())
    return _outputs(found)


def stack_outputs(config: Config) -> dict[str, str]:
    name = stack_name(config)
    with aws_errors(f"read the stack {name}"):
        outputs = _outputs(_describe(client(config, "cloudformation"), name) or {})
    if not outputs:
        raise UsageError(f"There is no finished stack {name} in this region. Make it with: lakemill infra deploy")
    return outputs


def _outputs(description: dict[str, Any]) -> dict[str, str]:
    return {each["OutputKey"]: each["OutputValue"] for each in description.get("Outputs", [])}


def _describe(api: Any, name: str) -> dict[str, Any] | None:
    try:
        return api.describe_stacks(StackName=name)["Stacks"][0]
    except api.exceptions.ClientError as error:
        if "does not exist" in str(error):
            return None
        raise


def _wait_until_stable(api: Any, name: str) -> dict[str, Any] | None:
    """Wait until no operation on the stack is in progress, and return its description if it still exists."""
    found = _describe(api, name)
    if found and found["StackStatus"] == "REVIEW_IN_PROGRESS":
        raise UsageError(f"The stack {name} waits for a change set to be reviewed. Execute that, or delete the stack.")
    if found and found["StackStatus"].endswith("_IN_PROGRESS"):
        with progress(f"Waiting for the stack {name}"):
            while found and found["StackStatus"].endswith("_IN_PROGRESS"):
                time.sleep(_POLL_SECONDS)
                found = _describe(api, name)
    return found


def _update(api: Any, request: dict[str, Any]) -> bool:
    """Start an update of the stack. Return False if there is nothing to change."""
    try:
        return bool(api.update_stack(**request))
    except api.exceptions.ClientError as error:
        if "No updates are to be performed" not in str(error):
            raise
    log.info("The stack needs no change.")
    return False


def _parameters(stack: Stack, found: dict[str, Any] | None) -> list[dict[str, str]]:
    """Choose the parameters, so that the stack creates an absent bucket or database and keeps owning what it made."""
    config = stack.config
    values = {name: parameter["Default"] for name, parameter in stack.template["Parameters"].items()}
    before = {each["ParameterKey"]: each["ParameterValue"] for each in (found or {}).get("Parameters", [])}
    owned = before.get("CreateBucket") == "true" and before.get("BucketName") == values["BucketName"]
    if not owned and _exists(client(config, "s3").head_bucket, Bucket=bucket_name(config)):
        log.info("The bucket %s exists, so its encryption and access are left as they are.", bucket_name(config))
        values["CreateBucket"] = "false"
    unowned = "CreateDatabase" in values and before.get("CreateDatabase") != "true"
    if unowned and _exists(client(config, "glue").get_database, Name=glue_database(config)):
        values["CreateDatabase"] = "false"
    return [{"ParameterKey": name, "ParameterValue": value} for name, value in values.items()]


def _exists(describe: Any, **arguments: str) -> bool:
    try:
        return bool(describe(**arguments))
    except Exception as error:
        if error_code(error) in ("404", "NoSuchBucket", "EntityNotFoundException"):
            return False
        if error_code(error) == "403":
            raise UsageError(
                f"The bucket {arguments['Bucket']} belongs to another account, or is closed to this identity. "
                "Choose another for home."
            ) from None
        raise


def _first_failure(api: Any, name: str, token: str) -> str:
    pages = api.get_paginator("describe_stack_events").paginate(StackName=name)
    ours = [event for event in pages.search("StackEvents") if event.get("ClientRequestToken") == token]
    for event in reversed(ours):  # they come newest first
        if event["ResourceStatus"].endswith("_FAILED"):
            return f"{event['LogicalResourceId']} failed: {event.get('ResourceStatusReason')}"
    return "Its events in the CloudFormation console say why."
