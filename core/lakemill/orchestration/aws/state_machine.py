"""The stage graph in the Amazon States Language. It is alike for all pipelines: CloudFormation fills in `${...}`."""

import json
from typing import Any

from lakemill.pipeline.graph import STAGES, StageSpec

State = dict[str, Any]

_BEGIN, _NOTIFY, _FAILED, _DONE = "Begin", "Notify", "Failed", "Done"
_CHOOSE, _BEGIN_WITH_FORM = "Has a form", "Begin with the form"
_FIRST_RETRY_SECONDS = 60


def job_kind(stage: StageSpec) -> str:
    """Name the queue and the job definition that a stage shares with others that need the same resources."""
    return stage.resources.capitalize()


def definition_text() -> str:
    return json.dumps(definition(), indent=2) + "\n"


def definition() -> dict[str, Any]:
    levels = _levels()
    names = [" and ".join(stage.name for stage in level) for level in levels]
    # Of the input, only `form` is kept, and `prepare` checks it: nobody can point an execution at another config.
    begin = {"run_id.$": "$$.Execution.Name", "config": "${ConfigUri}"}
    has_form = {"Variable": "$.form", "IsPresent": True, "Next": _BEGIN_WITH_FORM}
    form = {"form.$": "States.JsonToString($.form)"}
    states: dict[str, State] = {
        _CHOOSE: {"Type": "Choice", "Choices": [has_form], "Default": _BEGIN},
        _BEGIN: {"Type": "Pass", "Parameters": begin | {"form": "{}"}, "Next": names[0]},
        _BEGIN_WITH_FORM: {"Type": "Pass", "Parameters": begin | form, "Next": names[0]},
    }
    for level, name, following in zip(levels, names, [*names[1:], _DONE], strict=True):
        state = _task(level[0]) if len(level) == 1 else _parallel(level)
        failure = f"$.failed.{'_or_'.join(stage.name for stage in level)}"
        catch = [{"ErrorEquals": ["States.ALL"], "ResultPath": failure, "Next": _NOTIFY}]
        states[name] = state | {"Catch": catch, "Next": following}
    failed = {"Error": "Lakemill.StageFailed", "Cause": "A stage failed. `lakemill status EXECUTION_NAME` says why."}
    states |= {_DONE: {"Type": "Succeed"}, _NOTIFY: _notify(), _FAILED: {"Type": "Fail", **failed}}
    return {
        "Comment": "Made from lakemill's stage graph by `lakemill infra render`. The execution's name is the run id.",
        "StartAt": _CHOOSE,
        "States": states,
    }


def _levels() -> list[list[StageSpec]]:
    """Group the stages into steps that run one after another: each goes one step after the last that it waits for."""
    depths: dict[str, int] = {}
    for stage in STAGES:
        depths[stage.name] = max((depths[name] + 1 for name in stage.after), default=0)
    return [[stage for stage in STAGES if depths[stage.name] == depth] for depth in range(max(depths.values()) + 1)]


def _task(stage: StageSpec) -> State:
    kind, seconds = job_kind(stage), int(stage.timeout.total_seconds())
    form = {"form.$": "$.form"} if stage.begins_run else {"form": "{}"}
    retry = {"IntervalSeconds": _FIRST_RETRY_SECONDS, "BackoffRate": 2, "MaxAttempts": stage.retries}
    return {
        "Type": "Task",
        "Comment": stage.doc,
        # Step Functions waits for Batch's own event, so a long job adds nothing to the history.
        "Resource": "arn:aws:states:::batch:submitJob.sync",
        "Parameters": {
            "JobName": stage.name,
            "JobQueue": f"${{{kind}Queue}}",
            "JobDefinition": f"${{{kind}Job}}",
            "Parameters": {"stage": stage.name, "run_id.$": "$.run_id", "config.$": "$.config", **form},
            "Timeout": {"AttemptDurationSeconds": seconds},
        },
        "ResultPath": None,
        "TimeoutSeconds": seconds,
        "Retry": [{"ErrorEquals": ["States.ALL"], **retry}],
    }


def _parallel(stages: list[StageSpec]) -> State:
    branches = [{"StartAt": stage.name, "States": {stage.name: _task(stage) | {"End": True}}} for stage in stages]
    return {"Type": "Parallel", "Branches": branches, "ResultPath": None}


def _notify() -> State:
    text = "States.Format('Run {} of {} failed. See: lakemill status {}', $.run_id, $$.StateMachine.Name, $.run_id)"
    message = {"text.$": text, "run_id.$": "$.run_id", "config.$": "$.config", "failed.$": "$.failed"}
    return {
        "Type": "Task",
        "Resource": "arn:aws:states:::sns:publish",
        "Parameters": {"TopicArn": "${Topic}", "Subject": "A lakemill run failed", "Message": message},
        "ResultPath": None,
        "TimeoutSeconds": 60,
        "Retry": [{"ErrorEquals": ["States.ALL"], "IntervalSeconds": 5, "BackoffRate": 2, "MaxAttempts": 3}],
        "Catch": [{"ErrorEquals": ["States.ALL"], "ResultPath": None, "Next": _FAILED}],
        "Next": _FAILED,
    }
