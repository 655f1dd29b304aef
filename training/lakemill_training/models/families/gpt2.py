"""GPT-2 as Hugging Face stores it: learned positions, LayerNorm, biases and a GELU FFN."""

from typing import Any

from lakemill_training.models.families.family import ConfigJson, Family
from lakemill_training.models.traits import Sizes, Traits

_MODULES = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "blocks": "transformer.h",
    "attention_norm": "ln_1",
    "attention.query": "attn.c_attn",
    "attention.key": "attn.c_attn",
    "attention.value": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn.up": "mlp.c_fc",
    "ffn.down": "mlp.c_proj",
    "norm": "transformer.ln_f",
    "head": "lm_head",
}
_OPTIONS = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


def _from_config(config: ConfigJson, _name: str) -> dict[str, Any]:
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


def _to_config(model: Sizes) -> ConfigJson:
    return {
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


FAMILY = Family(
    traits=Traits(
        norm="layer",
        learned_positions=True,
        activation="gelu_tanh",
        qkv_bias=True,
        other_biases=True,
        grouped_queries=False,
    ),
    model_class="GPT2LMHeadModel",
    modules=_MODULES,
    options=_OPTIONS,
    from_config=_from_config,
    to_config=_to_config,
    tied_by_default=True,
    transposed=True,  # its layers are Conv1D
)
