"""Building the model `preview` from a trainer's payload. Nothing of a payload is used until all of it has passed."""

import json
from typing import Any

import numpy as np
import torch
from transformers import GPT2LMHeadModel, LlamaForCausalLM, MistralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM

from lakemill.config.evaluation import Precision
from lakemill.errors import UsageError
from lakemill.weight_sync import codec
from lakemill_serving.devices import dtype_for
from lakemill_serving.server.served import PREVIEW, ServedModel, loading_lock

_FAMILIES: dict[str, Any] = {
    "gpt2": GPT2LMHeadModel,
    "llama": LlamaForCausalLM,
    "mistral": MistralForCausalLM,
    "qwen2": Qwen2ForCausalLM,
    "qwen3": Qwen3ForCausalLM,
}
# These would have `transformers` fetch or run code.
_IGNORED = ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation")


def build_preview(payload: bytes, digest: str | None, device: str, precision: Precision = "auto") -> ServedModel:
    tensors, metadata = codec.decode(payload, digest)
    family = _FAMILIES.get(str(metadata.config.get("model_type")))
    if family is None:
        raise UsageError(f"The payload's model_type should be one of: {', '.join(_FAMILIES)}.")
    try:
        with loading_lock:
            config = family.config_class(**{k: v for k, v in metadata.config.items() if k not in _IGNORED})
            _check_shapes(family, config, tensors)
            weights = {name: torch.from_numpy(values) for name, values in tensors.items()}
            model = family.from_pretrained(None, config=config, state_dict=weights, dtype=dtype_for(precision, device))
        label = f"{PREVIEW}:step-{metadata.step}"
        served = ServedModel.build(
            model.to(device).eval(), json.dumps(metadata.tokenizer), metadata.tokenizer_config, label
        )
    except UsageError:
        raise
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise UsageError(f"The payload's config or tokenizer does not load: {str(error)[:300]}") from error
    if served.tokenizer.get_vocab_size() > served.vocabulary:
        raise UsageError(f"The payload's tokenizer has more ids than its {served.vocabulary:,} embeddings.")
    return served


def _check_shapes(family: Any, config: Any, tensors: dict[str, np.ndarray]) -> None:
    if config.num_hidden_layers > len(tensors):
        raise UsageError(f"The payload has too few tensors for the {config.num_hidden_layers:,} layers of its config.")
    with torch.device("meta"):
        expected = {name: list(parameter.shape) for name, parameter in family(config).named_parameters()}
    found = {name: list(values.shape) for name, values in tensors.items()}
    for name in sorted(expected.keys() | found.keys()):
        if found.get(name) != expected.get(name):
            raise UsageError(
                f"The weights do not fit their config: {name} is {found.get(name, 'missing')}, "
                f"and should be {expected.get(name, 'absent')}."
            )
