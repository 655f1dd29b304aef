"""Caching and replacing activations: the layer on which every method is built.

`run` makes a forward pass and keeps its activations. `resume` replays that pass with a change, and computes only
what the change can reach: later layers, later positions and, in the last layer, the last position. Many changes go
through at once, along a leading "variant" dimension. A batch holds prompts of one length, so nothing is padded.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lakemill_serving.interpret.network import Network

# resid: a layer's input. mid: the stream after its attention. pattern: [prompt, head, query, key].
Site = Literal["resid", "q", "k", "v", "pattern", "z", "mid", "mlp"]
Edits = Mapping[tuple[Site, int], Callable[[Tensor], Tensor]]
_Tap = Callable[[Site, int, Tensor], Tensor]

REPLAYABLE: tuple[Site, ...] = ("resid", "q", "k", "v", "z", "mid")

# Enough rows to keep matrix products efficient, and few enough to bound memory.
_TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class ActivationCache:
    """The activations of one pass. `cache["resid", network.layers]` is the stream after the last layer."""

    ids: Tensor  # [prompt, position]
    kept: dict[tuple[Site, int], Tensor]

    def __getitem__(self, key: tuple[Site, int]) -> Tensor:
        return self.kept[key]

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    def from_layer(self, first: int) -> "ActivationCache":
        """Drop the activations of earlier layers, which resuming from this one does not need."""
        return ActivationCache(self.ids, {key: value for key, value in self.kept.items() if key[1] >= first})


def run(
    network: Network, ids: Tensor, keep: tuple[Site, ...] = REPLAYABLE, edits: Edits | None = None
) -> ActivationCache:
    """Make a forward pass with `edits` applied, and cache the activations at the sites in `keep`."""
    kept: dict[tuple[Site, int], Tensor] = {}

    def tap(site: Site, layer: int, value: Tensor) -> Tensor:
        if edits and (site, layer) in edits:
            value = edits[site, layer](value)
        if site in keep:
            kept[site, layer] = value
        return value

    x = network.embed(ids)
    for layer in range(network.layers):
        x = tap("resid", layer, x)
        x = tap("mid", layer, x + _attend(network, layer, *network.qkv(layer, x, 0, ids.shape[1]), tap))
        x = x + tap("mlp", layer, network.mlp(layer, x))
    kept["resid", network.layers] = x
    return ActivationCache(ids, kept)


def resume(
    network: Network,
    base: ActivationCache,
    site: Literal["resid", "mid"],
    first: int,
    change: Tensor,
    edits: Edits | None = None,
) -> Tensor:
    """The final stream at the last position, [variant, prompt, width], after adding `change` at a site of a layer.

    `change` is [variant, prompt, position, width] and covers the last positions. Edits of keys and values see every
    position; other edits see the positions that are computed, which are again the last ones.
    """

    def tap(site: Site, layer: int, value: Tensor) -> Tensor:
        return edits[site, layer](value) if edits and (site, layer) in edits else value

    start = base.length - change.shape[-2]
    x = base[site, first][:, start:] + change
    for layer in range(first, network.layers):
        needed = slice(-1 if layer == network.layers - 1 else 0, None)
        if site == "mid" and layer == first:
            x = x[..., needed, :]
        else:
            q, k, v = network.qkv(layer, x, start, base.length)
            k, v = _after(base["k", layer][:, :start], k), _after(base["v", layer][:, :start], v)
            x = x[..., needed, :] + _attend(network, layer, q[..., needed, :, :], k, v, tap)
        x = x + tap("mlp", layer, network.mlp(layer, x))
    return x[..., -1, :]


def last_stream(network: Network, cache: ActivationCache) -> Tensor:
    return cache["resid", network.layers][:, -1]


def logits(network: Network, stream: Tensor) -> Tensor:
    return network.final_norm(stream) @ network.unembedding.T


def logit_difference(network: Network, stream: Tensor, answers: Tensor) -> Tensor:
    """The right answer's logit less the wrong one's, [..., prompt]. `answers` is [prompt, 2], in that order."""
    direction = network.unembedding[answers[:, 0]] - network.unembedding[answers[:, 1]]
    return (network.final_norm(stream) * direction).sum(-1)


def in_chunks(count: int, tokens_each: int) -> Iterator[slice]:
    size = max(1, _TOKENS_AT_ONCE // tokens_each)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _after(earlier: Tensor, later: Tensor) -> Tensor:
    return torch.cat((earlier.expand(len(later), *earlier.shape), later), dim=-3)


def _attend(network: Network, layer: int, q: Tensor, k: Tensor, v: Tensor, tap: _Tap) -> Tensor:
    q, k, v = tap("q", layer, q), tap("k", layer, k), tap("v", layer, v)
    queries, keys = q.shape[-3], k.shape[-3]
    future = torch.full((queries, keys), -torch.inf).triu(keys - queries + 1)
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) + future
    pattern = tap("pattern", layer, scores.softmax(-1))
    return network.attention_output(layer, tap("z", layer, torch.einsum("...hqk,...khd->...qhd", pattern, v)))
