"""Mistral: Llama, with attention that may be limited to a sliding window."""

from dataclasses import replace
from typing import Any

from lakemill_training.models.families import llama
from lakemill_training.models.families.family import ConfigJson
from lakemill_training.models.traits import Sizes

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}


def _from_config(config: ConfigJson, name: str) -> dict[str, Any]:
    config = _DEFAULTS | config
    return llama.FAMILY.from_config(config, name) | {"window": config["sliding_window"]}


def _to_config(model: Sizes) -> ConfigJson:
    return llama.FAMILY.to_config(model) | {"sliding_window": model.window}  # null too, or it would be the default


FAMILY = replace(
    llama.FAMILY,
    model_class="MistralForCausalLM",
    options={"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1.0,), "layer_types": (None,)},
    from_config=_from_config,
    to_config=_to_config,
)
