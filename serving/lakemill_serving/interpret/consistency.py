"""`inspect ccs`: contrast-consistent search, an unsupervised probe for what a model takes to be true."""

import random
from collections import defaultdict
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lakemill.errors import UsageError
from lakemill.progress import progress
from lakemill_serving.interpret.activations import in_chunks, logits, run
from lakemill_serving.interpret.examples import Example, ExampleSource, read_examples
from lakemill_serving.interpret.network import Network
from lakemill_serving.interpret.probes import score_probes
from lakemill_serving.interpret.report import InspectReport, ReportPart
from lakemill_serving.interpret.subject import ModelSource, open_subject
from lakemill_serving.loading import ConfigSource

_FEWEST_PAIRS = 20
_HELD_OUT = 0.4
_LABELS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class LayerScores(ReportPart):
    layer: int
    ccs: float
    ccs_loss: float
    supervised: float


class Ccs(InspectReport):
    _template = "ccs.html"

    training_pairs: int
    held_out_pairs: int
    chance: float  # always giving the held-out pairs' commoner label
    chance_margin: float  # guessing stays within this of its mean, 95 times in 100
    zero_shot: float
    layers: list[LayerScores]
    best_layer: int  # by held-out loss, which uses no label

    def __str__(self) -> str:
        lines = [
            f"Accuracy on {self.held_out_pairs} held-out pairs (chance {self.chance:.0%} ± {self.chance_margin:.0%}, "
            f"zero-shot {self.zero_shot:.0%}):",
            "  layer   CCS  supervised",
        ]
        for row in self.layers:
            mark = "  lowest CCS loss" if row.layer == self.best_layer else ""
            lines.append(f"  {row.layer:>5}  {row.ccs:4.0%}  {row.supervised:10.0%}{mark}")
        return "\n".join(lines)


@dataclass(frozen=True)
class _ContrastPair:
    where: str
    positive: str
    negative: str
    label: bool


@torch.no_grad()
def ccs(model: ModelSource, pairs: ExampleSource, *, seed: int = 0, config: ConfigSource = None) -> Ccs:
    """Fit a probe to each layer without labels, and score it on held-out pairs.

    Each pair has the texts `positive` and `negative`, and a `label` that says whether the positive one is true.
    """
    given = [_pair(example) for example in read_examples(pairs)]
    # A repeat, in either order, could land on both sides of the split.
    unique = list({frozenset((pair.positive, pair.negative)): pair for pair in given}.values())
    warnings = [f"{len(given) - len(unique)} repeated pairs were left out."] if len(unique) < len(given) else []
    labels = torch.tensor([pair.label for pair in unique])
    training = _split(labels, seed)
    subject = open_subject(model, config)
    texts = [subject.encode(text, pair.where) for pair in unique for text in (pair.positive, pair.negative)]
    states, likelihoods = (t.unflatten(0, (-1, 2)) for t in _read(subject.network, texts))

    layers = []
    with progress("Fitting probes", subject.network.layers) as report:
        for layer in range(subject.network.layers):
            layers.append(LayerScores(layer=layer, **asdict(score_probes(states[:, :, layer], labels, training, seed))))
            report(layer + 1)
    # Measured from the training pairs' mean, so that a plain liking for "yes" counts for nothing.
    margins = likelihoods[:, 0] - likelihoods[:, 1]
    zero_shot = ((margins > margins[training].mean()) == labels)[~training].double().mean().item()
    held_out, share = int((~training).sum()), labels[~training].double().mean().item()
    chance, margin = max(share, 1 - share), 1.96 * 0.5 / held_out**0.5
    best = min(layers, key=lambda row: row.ccs_loss)
    if best.ccs <= chance + margin:
        warnings.append(
            f"CCS found no truth direction: its most consistent probe (layer {best.layer}) scores {best.ccs:.0%}, "
            f"and guessing can reach {min(1, chance + margin):.0%}."
        )
    return Ccs(
        model=subject.name,
        warnings=warnings,
        training_pairs=len(unique) - held_out,
        held_out_pairs=held_out,
        chance=chance,
        chance_margin=margin,
        zero_shot=zero_shot,
        layers=layers,
        best_layer=best.layer,
    )


def _pair(example: Example) -> _ContrastPair:
    positive, negative, label = example.text("positive"), example.text("negative"), example.value("label")
    if positive == negative:
        raise UsageError(f"{example.where} has the same text twice. Make one the negation of the other.")
    if (truth := _LABELS.get(str(label).strip().lower())) is None:
        raise UsageError(
            f"{example.where} has the label {label!r}. Use true if the positive text is true, or else false."
        )
    return _ContrastPair(example.where, positive, negative, truth)


def _split(labels: Tensor, seed: int) -> Tensor:
    """Choose the training pairs, as a mask, keeping the labels' proportions."""
    if len(labels) < _FEWEST_PAIRS:
        raise UsageError(
            f"{len(labels)} distinct pairs are too few to fit and score a probe. Give {_FEWEST_PAIRS} or more."
        )
    training, rng = torch.ones(len(labels), dtype=torch.bool), random.Random(seed)
    for value in (True, False):
        indices = (labels == value).nonzero().flatten().tolist()
        if len(indices) < 2:
            raise UsageError(
                f"{len(indices)} of the pairs are labelled {str(value).lower()}, so a probe cannot be told from a "
                "constant. Make the positive text the true one in about half of the pairs."
            )
        training[rng.sample(indices, round(_HELD_OUT * len(indices)))] = False
    return training


def _read(network: Network, texts: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Each layer's output at each text's last token, [text, layer, width], and each text's log-probability."""
    states = network.unembedding.new_empty(len(texts), network.layers, network.unembedding.shape[1])
    likelihoods = network.unembedding.new_empty(len(texts))
    by_length = defaultdict(list)
    for index, ids in enumerate(texts):
        by_length[len(ids)].append(index)
    groups = [group[chunk] for length, group in by_length.items() for chunk in in_chunks(len(group), 4 * length)]
    with progress("Reading the pairs", len(groups)) as report:
        for done, group in enumerate(groups, 1):
            cache = run(network, torch.tensor([texts[index] for index in group]), keep=("resid",))
            states[group] = torch.stack([cache["resid", n + 1][:, -1] for n in range(network.layers)], dim=1)
            predictions = logits(network, cache["resid", network.layers][:, :-1])
            losses = F.cross_entropy(predictions.flatten(0, 1), cache.ids[:, 1:].flatten(), reduction="none")
            likelihoods[group] = -losses.view(len(group), cache.length - 1).sum(1)
            report(done)
    return states, likelihoods
