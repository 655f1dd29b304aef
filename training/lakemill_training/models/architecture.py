"""The shape of a model, apart from its weights and from how it is split."""

import math
from typing import Literal

from lakemill.config.training import Model
from lakemill.errors import UsageError
from lakemill_training.models.families import FAMILIES
from lakemill_training.models.traits import Sizes, Traits
from lakemill_training.parallel.divisors import divisors, nearest, nearest_multiples

Shape = tuple[int, ...]


class Architecture(Sizes):
    family: Literal["llama", "gpt2", "qwen3", "qwen2", "mistral"]

    @property
    def traits(self) -> Traits:
        return FAMILIES[self.family].traits

    def shapes(self) -> dict[str, Shape]:
        """The shape of every parameter of the whole model, by name. A tied output layer is `embedding.weight`."""
        shapes: dict[str, Shape] = {"embedding.weight": (self.vocab, self.hidden)}
        if self.traits.learned_positions:
            shapes["positions.weight"] = (self.positions, self.hidden)
        block = self.block_shapes()
        shapes |= {f"blocks.{layer}.{name}": shape for layer in range(self.layers) for name, shape in block.items()}
        shapes |= _module("norm", (self.hidden,), self.traits.norm == "layer")
        return shapes if self.tied else shapes | {"head.weight": (self.vocab, self.hidden)}

    def block_shapes(self) -> dict[str, Shape]:
        traits, hidden, ffn = self.traits, self.hidden, self.ffn_hidden
        inner, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        head_norms = ("attention.query_norm", "attention.key_norm") if traits.qk_norm else ()
        return {
            **_module("attention_norm", (hidden,), traits.norm == "layer"),
            **_module("attention.query", (inner, hidden), traits.qkv_bias),
            **_module("attention.key", (kv, hidden), traits.qkv_bias),
            **_module("attention.value", (kv, hidden), traits.qkv_bias),
            **_module("attention.out", (hidden, inner), traits.other_biases),
            **{f"{name}.weight": (self.head_dim,) for name in head_norms},
            **_module("ffn_norm", (hidden,), traits.norm == "layer"),
            **(_module("ffn.gate", (ffn, hidden), traits.other_biases) if traits.gated else {}),
            **_module("ffn.up", (ffn, hidden), traits.other_biases),
            **_module("ffn.down", (hidden, ffn), traits.other_biases),
        }

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes().values())

    def flops_per_token(self, seq_len: int) -> int:
        """Count a token's FLOPs, forward and backward: only the causal half of attention, and no recomputation."""
        matrices = [shape for name, shape in self.shapes().items() if name.startswith("blocks.") and len(shape) == 2]
        weights = sum(map(math.prod, matrices)) + self.vocab * self.hidden
        return 6 * weights + 6 * self.layers * self.heads * self.head_dim * seq_len


def _module(name: str, shape: Shape, biased: bool) -> dict[str, Shape]:
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if biased else {})


def design(model: Model, *, vocab: int, seq_len: int, eod_id: int) -> Architecture:
    """The architecture of a model that is trained from scratch."""
    traits, kv_heads = FAMILIES[model.family].traits, model.kv_heads or model.heads
    unit = model.heads * (1 if traits.learned_positions else 2)  # rotary embeddings turn pairs of channels
    if model.hidden % unit:
        need = "the same width" if traits.learned_positions else "an even width"
        raise UsageError(
            f"model.hidden is {model.hidden}, which does not give each of {model.heads} heads {need}. "
            f"Use {nearest_multiples(model.hidden, unit)}."
        )
    for key, in_vain in {
        "rope_base": model.rope_base and traits.learned_positions,
        "kv_heads": kv_heads != model.heads and not traits.grouped_queries,
    }.items():
        if in_vain:
            raise UsageError(
                f"model.{key} is set, but the {model.family} family has no such setting. Remove it, or use llama."
            )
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
        ffn_hidden=model.ffn_hidden or (gated_width if traits.gated else 4 * model.hidden),
        tied=model.tie_embeddings,
        rope_base=model.rope_base or 10_000.0,
        bos_id=eod_id,
        eos_id=eod_id,
    )
