"""Between an Architecture and a Hugging Face `config.json`, in the terms of transformers 4 and 5 alike."""

from typing import Any

from lakemill.errors import UsageError
from lakemill_training.architecture import Architecture

# Options that change the mathematics, with the values that we compute. The first is the default.
_OPTIONS: dict[str, dict[str, tuple[Any, ...]]] = {
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    "llama": {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1.0,),
    },
}
_CLASSES = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM"}
_ROPE_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def from_config(config: dict[str, Any], name: str) -> Architecture:
    family = config.get("model_type")
    if family not in _OPTIONS:
        raise UsageError(f'{name} has model_type "{family}", which cannot be trained here. Use a llama or gpt2 model.')
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for key, allowed in (_OPTIONS[family] | {"quantization_config": (None,), "auto_map": (None,)}).items():
        if (value := (config | rope).get(key)) is not None and value not in allowed:
            raise UsageError(f"{name} has {key} = {value!r}, which is not supported. Use a model without that option.")
    try:
        shape = _gpt2_shape(config) if family == "gpt2" else _llama_shape(config, rope, name)
        tokens = {"bos_id": config.get("bos_token_id"), "eos_id": config.get("eos_token_id")}
        tied = config.get("tie_word_embeddings", family == "gpt2")
        return Architecture(family=family, vocab=config["vocab_size"], tied=tied, **shape, **tokens)
    except KeyError as error:
        raise UsageError(f"The config.json of {name} has no {error}. Restore the model's own file.") from None
    except (ValueError, TypeError, ZeroDivisionError):
        raise UsageError(f"The config.json of {name} has sizes that are not numbers above zero. Restore it.") from None


def _gpt2_shape(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "positions": config["n_positions"],
        "layers": config["n_layer"],
        "hidden": config["n_embd"],
        "heads": config["n_head"],
        "kv_heads": config["n_head"],
        "head_dim": config["n_embd"] // config["n_head"],
        "ffn_hidden": config.get("n_inner") or 4 * config["n_embd"],
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
    }


def _llama_shape(config: dict[str, Any], rope: dict[str, Any], name: str) -> dict[str, Any]:
    kind, scaling = rope.get("rope_type") or rope.get("type") or "default", None
    if kind in _ROPE_KEYS:
        scaling = {"rope_type": kind} | {key: rope[key] for key in _ROPE_KEYS[kind]}
    elif kind != "default":
        raise UsageError(f'{name} has rope_type "{kind}", which is not supported. Use default, linear or llama3 RoPE.')
    heads = config["num_attention_heads"]
    return {
        "positions": config.get("max_position_embeddings", 2048),
        "layers": config["num_hidden_layers"],
        "hidden": config["hidden_size"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "ffn_hidden": config["intermediate_size"],
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_base": rope.get("rope_theta") or config.get("rope_theta", 10_000.0),
        "rope_scaling": scaling,
    }


def token_ids(model: Architecture) -> dict[str, Any]:
    return {"bos_token_id": model.bos_id, "eos_token_id": model.eos_id}


def to_config(model: Architecture) -> dict[str, Any]:
    common = token_ids(model) | {
        "architectures": [_CLASSES[model.family]],
        "model_type": model.family,
        "vocab_size": model.vocab,
        "tie_word_embeddings": model.tied,
        "torch_dtype": "float32",  # transformers 4
        "dtype": "float32",
    }
    if model.family == "gpt2":
        return common | {
            "n_positions": model.positions,
            "n_layer": model.layers,
            "n_embd": model.hidden,
            "n_head": model.heads,
            "n_inner": model.ffn_hidden,
            "layer_norm_epsilon": model.norm_eps,
            "activation_function": "gelu_new",
            "attn_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "resid_pdrop": 0.0,
        }
    return common | {
        "max_position_embeddings": model.positions,
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "intermediate_size": model.ffn_hidden,
        "rms_norm_eps": model.norm_eps,
        "hidden_act": "silu",
        # Version 4 reads these two and version 5 converts them. Given only version 5's `rope_parameters`, version 4
        # silently uses a base of 10,000.
        "rope_theta": model.rope_base,
        "rope_scaling": model.rope_scaling,
    }
