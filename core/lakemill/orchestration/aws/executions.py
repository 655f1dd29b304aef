"""Starting and following executions of a pipeline's state machine."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lakemill.config import Config
from lakemill.orchestration.aws.account import aws_errors, client
from lakemill.orchestration.aws.deploy import stack_outputs
from lakemill.pipeline.runs import new_run_id
from lakemill.progress import progress

_POLL_SECONDS = 5


@dataclass(frozen=True)
class Execution:
    run_id: str
    arn: str

    @property
    def url(self) -> str:
        region = self.arn.split(":")[3]
        return f"https://{region}.console.aws.amazon.com/states/home?region={region}#/v2/executions/details/{self.arn}"


def start(config: Config, form: Mapping[str, Any] | None = None) -> Execution:
    machine, run_id = stack_outputs(config)["StateMachine"], new_run_id()
    with aws_errors("start an execution"):
        started = client(config, "stepfunctions").start_execution(
            stateMachineArn=machine, name=run_id, input=json.dumps({"form": form} if form else {})
        )
    return Execution(run_id, started["executionArn"])


def succeeds(config: Config, execution: Execution) -> bool:
    """Wait for the execution to end, and return whether it succeeded."""
    api = client(config, "stepfunctions")
    with aws_errors(f"follow the execution {execution.run_id}"), progress(f"Waiting for {execution.run_id}"):
        while (status := api.describe_execution(executionArn=execution.arn)["status"]) == "RUNNING":
            time.sleep(_POLL_SECONDS)
    return status == "SUCCEEDED"
