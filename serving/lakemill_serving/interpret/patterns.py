"""`inspect attention`: where each head looks, over a prompt's tokens."""

import base64
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from lakemill.errors import UsageError
from lakemill_serving.interpret.activations import run
from lakemill_serving.interpret.report import Grid, InspectReport
from lakemill_serving.interpret.subject import Head, ModelSource, as_list, open_subject
from lakemill_serving.loading import ConfigSource

_MOST_WEIGHTS = 10_000_000  # beyond this, the JSON and the page are too large to open


class Attention(InspectReport):
    _template = "attention.html"

    tokens: list[str]
    patterns: dict[str, Grid]  # "layer.head" to [query][key]

    def _packed(self) -> dict[str, str]:
        """Encode each pattern's lower triangle for the page, in base64 with one byte a weight."""
        lower = np.tril_indices(len(self.tokens))
        return {
            head: base64.b64encode((np.array(grid)[lower] * 255).round().astype(np.uint8).tobytes()).decode()
            for head, grid in self.patterns.items()
        }

    def __str__(self) -> str:
        # Idle heads rest on the first token, so it says little.
        keys = range(min(1, len(self.tokens) - 1), len(self.tokens))
        focus = [(*max((grid[-1][key], key) for key in keys), head) for head, grid in self.patterns.items()]
        lines = [f"Strongest attention from the last token, {self.tokens[-1]!r}, leaving out the first token:"]
        for weight, key, head in sorted(focus, reverse=True)[:8]:
            lines.append(f"  {head:>6}  {weight:4.0%} on {self.tokens[key]!r} (position {key})")
        return "\n".join(lines)


@torch.no_grad()
def attention(
    model: ModelSource, prompt: str, *, heads: str | Sequence[str] = (), config: ConfigSource = None
) -> Attention:
    """The attention pattern of every head, or of `heads` ("layer.head"), over the prompt's tokens."""
    subject = open_subject(model, config)
    network, ids = subject.network, subject.encode(prompt)
    every = [Head(layer, head) for layer in range(network.layers) for head in range(network.heads)]
    chosen = sorted({subject.head(name) for name in as_list(heads)}) or every
    if len(chosen) * len(ids) ** 2 > _MOST_WEIGHTS:
        raise UsageError(
            f"{len(chosen):,} patterns over {len(ids):,} tokens are too many to show. Shorten the prompt, or choose "
            f"at most {_MOST_WEIGHTS // len(ids) ** 2} heads with --head."
        )
    patterns: dict[str, Grid] = {}

    def record(layer: int, pattern: torch.Tensor) -> torch.Tensor:
        patterns.update({str(head): pattern[0, head.head].tolist() for head in chosen if head.layer == layer})
        return pattern

    run(network, torch.tensor([ids]), (), {("pattern", n): partial(record, n) for n in range(network.layers)})
    return Attention(model=subject.name, tokens=subject.pieces(ids), patterns=patterns)
