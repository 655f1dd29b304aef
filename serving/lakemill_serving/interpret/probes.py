"""Linear probes on contrast pairs. `pairs` is [pair, 2, width]: the positive text, then the negative."""

from dataclasses import dataclass

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

_RESTARTS, _STEPS, _LEARNING_RATE, _WEIGHT_DECAY = 10, 300, 0.01, 0.01


@dataclass(frozen=True)
class ProbeScores:
    """The accuracy of both probes, and the loss of the CCS probe, on the held-out pairs."""

    ccs: float
    ccs_loss: float
    supervised: float


def score_probes(pairs: Tensor, labels: Tensor, training: Tensor, seed: int) -> ProbeScores:
    """Fit on the pairs that `training` marks, and score on the rest. A label says that the positive is true."""
    # Each side is standardised apart, or the probe would only learn which side it is looking at.
    pairs = ((pairs - pairs[training].mean(0)) / pairs[training].std(0).clamp(min=1e-6)).float()
    fit, held_out = pairs[training], pairs[~training]
    weight, bias = _search(fit, seed)

    def believes_positive(x: Tensor) -> Tensor:
        return (x[:, 0] - x[:, 1]) @ weight > 0

    # The loss cannot tell true from false. That one bit comes from the training labels, never the held-out ones.
    flipped = _accuracy(believes_positive(fit), labels[training]) < 0.5
    supervised = LogisticRegression(max_iter=1000).fit((fit[:, 0] - fit[:, 1]).numpy(), labels[training].numpy())
    predicted = torch.tensor(supervised.predict((held_out[:, 0] - held_out[:, 1]).numpy()))
    return ProbeScores(
        ccs=_accuracy(believes_positive(held_out) ^ flipped, labels[~training]),
        ccs_loss=_loss(held_out @ weight + bias).item(),
        supervised=_accuracy(predicted, labels[~training]),
    )


def _search(pairs: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Train several probes side by side without labels, and return the weight and bias of the best."""
    width = pairs.shape[-1]
    # Starting small lets the strongest consistent direction grow first; a large start memorises the pairs instead.
    weights = torch.randn(width, _RESTARTS, generator=torch.Generator().manual_seed(seed)) * 0.01 / width**0.5
    biases = torch.zeros(_RESTARTS)
    parameters = [weights.requires_grad_(), biases.requires_grad_()]
    optimizer = torch.optim.SGD(parameters, lr=_LEARNING_RATE, momentum=0.9, weight_decay=_WEIGHT_DECAY)
    with torch.enable_grad():
        for _ in range(_STEPS):
            optimizer.zero_grad()
            _loss(pairs @ weights + biases).sum().backward()
            optimizer.step()
    weights, biases = weights.detach(), biases.detach()
    best = _loss(pairs @ weights + biases).argmin()
    return weights[:, best], biases[best]


def _loss(scores: Tensor) -> Tensor:
    """The CCS loss: the probabilities of a statement and its negation should sum to one, and not both be a half."""
    positive, negative = scores.sigmoid().unbind(1)
    return ((positive + negative - 1).square() + torch.minimum(positive, negative).square()).mean(0)


def _accuracy(predicted: Tensor, labels: Tensor) -> float:
    return (predicted == labels).double().mean().item()
