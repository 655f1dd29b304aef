"""The overrides that a triggered run may carry. Airflow renders them as a form, and checks them as JSON Schema.

They are numbers and choices only, so whoever may trigger a run cannot point it at other files or servers.
"""

import json
from collections.abc import Mapping
from typing import Any

from lakemill.errors import UsageError
from lakemill.pipeline.graph import STAGES

FORCE = "force"
_COUNT = {"type": "integer", "minimum": 1}

FIELDS: dict[str, dict[str, Any]] = {
    "retrain.mode": {"title": "Mode", "type": "string", "enum": ["scratch", "continue"]},
    "retrain.replay": {"title": "Share of older data", "type": "number", "minimum": 0, "exclusiveMaximum": 1},
    "retrain.min_new_documents": {"title": "Fewest new documents", "type": "integer", "minimum": 0},
    "train.steps": {"title": "Steps", **_COUNT},
    "train.epochs": {"title": "Epochs, in place of steps", "type": "number", "exclusiveMinimum": 0},
    "train.from_step": {"title": "Go on from the last run's checkpoint of step", **_COUNT},
    "train.lr": {"title": "Learning rate", "type": "number", "exclusiveMinimum": 0},
    "train.global_batch": {"title": "Sequences a step", **_COUNT},
    "train.micro_batch": {"title": "Sequences a pass", **_COUNT},
    "train.seed": {"title": "Seed", "type": "integer", "minimum": 0},
    "parallel.tensor": {"title": "Tensor-parallel ranks", **_COUNT},
    "parallel.data": {"title": "Data-parallel ranks", **_COUNT},
    FORCE: {"title": "Ignore the cache of", "type": "string", "enum": [stage.name for stage in STAGES if stage.cached]},
}


def check_keys(values: Mapping[str, Any]) -> None:
    if unknown := sorted(values.keys() - FIELDS.keys()):
        raise UsageError(
            f"A trigger cannot set {json.dumps(unknown[0])}. Change the config, or use: {', '.join(FIELDS)}."
        )


def prepare_arguments(values: Mapping[str, Any]) -> list[str]:
    """Turn the filled-in fields into arguments for `lakemill stage prepare`."""
    check_keys(values)
    filled = {key: value for key, value in values.items() if value is not None}
    for key, value in filled.items():
        choices = FIELDS[key].get("enum")
        if not (value in choices if choices else isinstance(value, int | float)):
            wanted = f"one of {', '.join(choices)}" if choices else "a number"
            raise UsageError(f"The trigger parameter {key} should be {wanted}.")
    return [f"--force={value}" if key == FORCE else f"--set={key}={json.dumps(value)}" for key, value in filled.items()]
