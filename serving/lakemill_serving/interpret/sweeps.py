"""Patching every component in turn. Each sweep replays `base` with activations taken from `donor`.

Each returns logit differences with the prompt as the last dimension.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lakemill_serving.interpret.activations import (
    ActivationCache,
    Site,
    in_chunks,
    last_stream,
    logit_difference,
    resume,
)
from lakemill_serving.interpret.network import Network
from lakemill_serving.interpret.subject import Head


@dataclass(frozen=True)
class Receiver:
    """The input of a later head at which a patched path ends."""

    head: Head
    input: Literal["q", "k", "v"]


@dataclass(frozen=True)
class Contrast:
    """Two runs on prompts of one length: `base`, which is patched, and `donor`, which gives the activations."""

    network: Network
    base: ActivationCache
    donor: ActivationCache
    answers: Tensor  # [prompt, 2]

    @property
    def first_difference(self) -> int:
        """The first position at which the two runs' tokens differ. Before it, a patch changes nothing."""
        return int((self.base.ids != self.donor.ids).any(0).int().argmax())

    @property
    def unpatched(self) -> Tensor:
        return self.score(last_stream(self.network, self.base))

    def score(self, stream: Tensor) -> Tensor:
        return logit_difference(self.network, stream, self.answers)

    def change(self, site: Site, layer: int) -> Tensor:
        return self.donor[site, layer] - self.base[site, layer]


def patch_heads(contrast: Contrast, layer: int) -> Tensor:
    """Replace each head's output in turn, at every position. Returns [head, prompt]."""
    network = contrast.network
    changes = network.head_outputs(layer, contrast.change("z", layer)[:, contrast.first_difference :])
    chunks = in_chunks(network.heads, changes.shape[1] * changes.shape[2])
    return torch.cat([contrast.score(resume(network, contrast.base, "mid", layer, changes[c])) for c in chunks])


def patch_residual(contrast: Contrast, layer: int) -> Tensor:
    """Replace the layer's input at each position in turn. Returns [position, prompt]."""
    return _by_position(contrast, layer, contrast.change("resid", layer))


def patch_mlp(contrast: Contrast, layer: int) -> Tensor:
    """Replace the MLP's output at each position in turn. Returns [position, prompt]."""
    return _by_position(contrast, layer + 1, contrast.change("resid", layer + 1) - contrast.change("mid", layer))


def _by_position(contrast: Contrast, layer: int, change: Tensor) -> Tensor:
    prompts, length = contrast.base.ids.shape
    first = contrast.first_difference
    rows = [contrast.unpatched.expand(first, prompts)]
    for chunk in in_chunks(length - first, prompts * (length - first)):
        start = first + chunk.start
        one_position_each = torch.eye(chunk.stop - chunk.start, length - start)[:, None, :, None]
        changes = one_position_each * change[:, start:]
        rows.append(contrast.score(resume(contrast.network, contrast.base, "resid", layer, changes)))
    return torch.cat(rows)


def patch_paths(
    contrast: Contrast, layer: int, receivers: Sequence[Receiver], at: Tensor | None = None, read_from: int = 0
) -> Tensor:
    """Replace each head's output on its direct paths to the receivers, or else the logits. Returns [head, prompt].

    A direct path runs through the residual stream and MLPs, and through no other head. `at`, [prompt], narrows the
    patch to one position of each prompt. The receivers feel it only at positions from `read_from` on.
    """
    network, base = contrast.network, contrast.base
    later = [receiver for receiver in receivers if receiver.head.layer > layer]
    if receivers and not later:
        return contrast.unpatched.expand(network.heads, -1)
    difference = contrast.change("z", layer)
    span = slice(contrast.first_difference, base.length)
    if at is not None:
        difference = difference * (torch.arange(base.length) == at[:, None])[..., None, None]
        span = slice(int(at.min()), int(at.max()) + 1)
    if not receivers:
        span = slice(base.length - 1, base.length)
    changes = network.head_outputs(layer, difference[:, span])
    start = max(span.start, read_from)
    rows = []
    for chunk in in_chunks(network.heads, len(base.ids) * (base.length - span.start)):
        streams = _with_attention_frozen(network, base, layer, changes[chunk], span)
        if later:
            rows.append(contrast.score(_deliver(network, base, streams, later, span, start)))
        else:
            *_, (_, final) = streams
            rows.append(contrast.score(final[..., -1, :]))
    return torch.cat(rows)


def _with_attention_frozen(
    network: Network, base: ActivationCache, first: int, change: Tensor, span: slice
) -> Iterator[tuple[int, Tensor]]:
    """Each later layer and its input, when MLPs respond to the change and attention does not."""
    for layer in range(first, network.layers):
        x = base["mid", layer][:, span] + change
        x = x + network.mlp(layer, x)
        yield layer + 1, x
        change = x - base["resid", layer + 1][:, span]


def _deliver(
    network: Network,
    base: ActivationCache,
    streams: Iterator[tuple[int, Tensor]],
    receivers: Sequence[Receiver],
    span: slice,
    start: int,
) -> Tensor:
    """Give the receivers the inputs that they would compute from `streams`, and let the rest of the model respond."""
    layers = {receiver.head.layer for receiver in receivers}
    edits: dict[tuple[Site, int], Callable[[Tensor], Tensor]] = {}
    for layer, x in streams:
        if layer in layers:
            sites: tuple[Site, ...] = ("q", "k", "v")
            for site, value in zip(sites, network.qkv(layer, x, span.start, base.length), strict=True):
                if heads := sorted({r.head.head for r in receivers if (r.head.layer, r.input) == (layer, site)}):
                    inputs = base[site, layer][..., heads, :].repeat(len(x), 1, 1, 1, 1)
                    inputs[:, :, span] = value[..., heads, :]
                    edits[site, layer] = overwrite(heads, inputs)
        if layer == max(layers):
            break
    unchanged = x.new_zeros(len(x), 1, base.length - start, 1)
    return resume(network, base, "resid", min(layers), unchanged, edits)


def overwrite(heads: list[int], values: Tensor) -> Callable[[Tensor], Tensor]:
    """An edit that sets these heads to `values`, [..., every position, len(heads), head width]."""

    def edit(activation: Tensor) -> Tensor:
        activation = activation.clone()
        activation[..., heads, :] = values[..., -activation.shape[-3] :, :, :]
        return activation

    return edit
