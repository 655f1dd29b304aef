"""The shape of a model, apart from its weights and from how it is split."""

import math
from typing import Any, Literal

from lakemill.config.section import Count
from lakemill.config.training import Model
from lakemill.errors import UsageError
from lakemill.storage.artifacts import Record
from lakemill_training.parallel.divisors import divisors, nearest, nearest_multiples

Shape = tuple[int, ...]


class Architecture(Record):
    family: Literal["llama", "gpt2"]
    vocab: Count
    positions: Count  # the longest sequence: for GPT-2, the rows of its position table
    layers: Count
    hidden: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    ffn_hidden: Count
    tied: bool
    norm_eps: float = 1e-5
    rope_base: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None  # in Hugging Face's terms, with its `rope_type`
    bos_id: int | None = None
    eos_id: int | list[int] | None = None

    def shapes(self) -> dict[str, Shape]:
        """The shape of every parameter of the whole model, by name. A tied output layer is `embedding.weight`."""
        gpt2, hidden = self.family == "gpt2", self.hidden
        inner, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        block: dict[str, Shape] = {
            "attention_norm": (hidden,),
            "attention.query": (inner, hidden),
            "attention.key": (kv, hidden),
            "attention.value": (kv, hidden),
            "attention.out": (hidden, inner),
            "ffn_norm": (hidden,),
            **({} if gpt2 else {"ffn.gate": (self.ffn_hidden, hidden)}),
            "ffn.up": (self.ffn_hidden, hidden),
            "ffn.down": (hidden, self.ffn_hidden),
        }
        modules = {f"blocks.{layer}.{name}": shape for layer in range(self.layers) for name, shape in block.items()}
        shapes: dict[str, Shape] = {"embedding.weight": (self.vocab, hidden)}
        if gpt2:
            shapes["positions.weight"] = (self.positions, hidden)
        for name, shape in (modules | {"norm": (hidden,)}).items():
            shapes[f"{name}.weight"] = shape
            if gpt2:
                shapes[f"{name}.bias"] = shape[:1]
        return shapes if self.tied else shapes | {"head.weight": (self.vocab, hidden)}

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes().values())

    def flops_per_token(self, seq_len: int) -> int:
        """Count a token's FLOPs, forward and backward: only the causal half of attention, and no recomputation."""
        matrices = [shape for name, shape in self.shapes().items() if name.startswith("blocks.") and len(shape) == 2]
        weights = sum(map(math.prod, matrices)) + self.vocab * self.hidden
        return 6 * weights + 6 * self.layers * self.heads * self.head_dim * seq_len


def design(model: Model, *, vocab: int, seq_len: int, eod_id: int) -> Architecture:
    """The architecture of a model that is trained from scratch."""
    llama, kv_heads = model.family == "llama", model.kv_heads or model.heads
    unit = model.heads * (2 if llama else 1)  # rotary embeddings turn pairs of channels
    if model.hidden % unit:
        need = "an even width" if llama else "the same width"
        raise UsageError(
            f"model.hidden is {model.hidden}, which does not give each of {model.heads} heads {need}. "
            f"Use {nearest_multiples(model.hidden, unit)}."
        )
    if not llama and (kv_heads != model.heads or model.rope_base):
        key = "rope_base" if model.rope_base else "kv_heads"
        raise UsageError(f"model.{key} is set, but the gpt2 family has no such setting. Remove it, or use llama.")
    if model.heads % kv_heads:
        raise UsageError(
            f"model.kv_heads is {kv_heads}, which does not divide the {model.heads} heads. "
            f"Use {nearest(kv_heads, divisors(model.heads))}."
        )
    multiple = math.lcm(32, model.heads)  # so that whatever divides the heads divides the FFN too
    gated_width = math.ceil(8 * model.hidden / 3 / multiple) * multiple
    return Architecture(
        family=model.family,
        vocab=vocab,
        positions=seq_len,
        layers=model.layers,
        hidden=model.hidden,
        heads=model.heads,
        kv_heads=kv_heads,
        head_dim=model.hidden // model.heads,
        ffn_hidden=model.ffn_hidden or (gated_width if llama else 4 * model.hidden),
        tied=model.tie_embeddings,
        rope_base=model.rope_base or 10_000.0,
        bos_id=eod_id,
        eos_id=eod_id,
    )
