"""Where each of our parameters lies in a Hugging Face checkpoint."""

import re
from dataclasses import dataclass

from lakemill_training.architecture import Architecture, Shape

_MODULES = {
    "llama": {
        "embedding": "model.embed_tokens",
        "blocks": "model.layers",
        "attention_norm": "input_layernorm",
        "attention.query": "self_attn.q_proj",
        "attention.key": "self_attn.k_proj",
        "attention.value": "self_attn.v_proj",
        "attention.out": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn.gate": "mlp.gate_proj",
        "ffn.up": "mlp.up_proj",
        "ffn.down": "mlp.down_proj",
        "norm": "model.norm",
        "head": "lm_head",
    },
    "gpt2": {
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
    },
}


@dataclass(frozen=True)
class Stored:
    """One of their tensors: some of ours stacked by rows, and then perhaps transposed."""

    parts: dict[str, Shape]
    transposed: bool

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        return shape[::-1] if self.transposed else shape


def stored_tensors(model: Architecture) -> dict[str, Stored]:
    modules = _MODULES[model.family]
    tensors: dict[str, Stored] = {}
    for name, shape in model.shapes().items():
        module, _, kind = name.rpartition(".")
        block = re.fullmatch(r"blocks\.(\d+)\.(.+)", module)
        theirs = f"{modules['blocks']}.{block[1]}.{modules[block[2]]}" if block else modules[module]
        transposed = model.family == "gpt2" and bool(block) and len(shape) == 2  # its Conv1D is [inputs, outputs]
        tensors.setdefault(f"{theirs}.{kind}", Stored({}, transposed)).parts[name] = shape
    return tensors
