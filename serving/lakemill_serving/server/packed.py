"""One forward pass over many sequences, packed end to end with no padding, each with a KV cache of its own.

The model is `transformers`' own. Only its attention function is replaced, through the interface meant for that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from lakemill.errors import UsageError

_NAME = "lakemill_packed"
_ROUNDINGS = 8  # by how many of its last digits the largest logit may differ between two ways of computing it


@dataclass
class KVCache:
    capacity: int
    length: int = 0
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # [1, kv heads, capacity, head size]

    def extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values, and return all that it has."""
        if layer not in self.layers:
            keys, values = (new.new_empty(1, new.shape[1], self.capacity, new.shape[3]) for new in (key, value))
            self.layers[layer] = keys, values
        keys, values = self.layers[layer]
        end = self.length + key.shape[2]
        keys[:, :, self.length : end] = key
        values[:, :, self.length : end] = value
        return keys[:, :, :end], values[:, :, :end]


@dataclass(frozen=True)
class TokenChunk:
    """The next tokens of one sequence."""

    cache: KVCache
    ids: list[int]
    scored: int  # logits are wanted after this many of its last tokens


def forward(model: Any, chunks: Sequence[TokenChunk]) -> tuple[Tensor, ...]:
    """Run the model once over all chunks, and return each one's logits, [scored, vocabulary], on the CPU."""
    ids = [token for chunk in chunks for token in chunk.ids]
    positions = [chunk.cache.length + offset for chunk in chunks for offset in range(len(chunk.ids))]
    ends = accumulate(len(chunk.ids) for chunk in chunks)
    rows = [row for chunk, end in zip(chunks, ends, strict=True) for row in range(end - chunk.scored, end)]
    logits = model(
        input_ids=torch.tensor([ids], device=model.device),
        position_ids=torch.tensor([positions], device=model.device),
        logits_to_keep=rows,  # as a list, it indexes the last layer's output on whichever GPU that is
        use_cache=False,
        chunks=chunks,
    ).logits
    for chunk in chunks:
        chunk.cache.length += len(chunk.ids)
    return logits[0].float().cpu().split([chunk.scored for chunk in chunks])


@torch.inference_mode()
def use_packed_attention(model: Any, name: str) -> None:
    """Switch a model to packed attention, and refuse one that then computes something else."""
    refusal = UsageError(
        f"{name} is a {model.config.model_type} model, whose attention this server cannot batch. "
        "Serve a llama or gpt2 model, or use vLLM."
    )
    if not set(getattr(model.config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}:
        raise refusal
    ids = [1, 2, 3]
    expected = model(torch.tensor([ids], device=model.device), use_cache=False).logits[0, -1].float().cpu()
    if not expected.isfinite().all():
        raise UsageError(f"{name} computes NaN or infinity. Its weights are damaged, or its training diverged.")
    try:
        model.set_attn_implementation(_NAME)
        cache = KVCache(len(ids))
        forward(model, [TokenChunk(KVCache(1), [0], 1), TokenChunk(cache, ids[:-1], 0)])
        (found,) = forward(model, [TokenChunk(cache, ids[-1:], 1)])
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise refusal from error
    rounding = _ROUNDINGS * torch.finfo(model.dtype).eps * expected.abs().max().item()  # it matters only in bf16
    if not cache.layers or not torch.allclose(found[0], expected, rtol=1e-3, atol=max(1e-3, rounding)):
        raise refusal


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    chunks: Sequence[TokenChunk],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    sizes = [len(chunk.ids) for chunk in chunks]
    grouped = query.shape[1] != key.shape[1]
    outputs = []
    for chunk, queries, *new in zip(chunks, *(each.split(sizes, 2) for each in (query, key, value)), strict=True):
        keys, values = chunk.cache.extend(module.layer_idx, *new)
        past, count, mask = chunk.cache.length, len(chunk.ids), None
        windowed = sliding_window is not None and past + count > sliding_window
        if windowed or (past and count > 1):
            mask = torch.ones(count, past + count, dtype=torch.bool, device=query.device).tril(past)
            mask = mask.triu(past - sliding_window + 1) if sliding_window else mask
        causal = mask is None and count > 1
        outputs.append(
            scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=causal, scale=scaling, enable_gqa=grouped
            )
        )
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)
