"""`inspect ioi`: recovering the indirect-object circuit, by path patching backwards from the logits.

The procedure is that of Wang et al. (arXiv 2211.00593). Which heads it finds is up to the model.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from lakemill.errors import UsageError
from lakemill.progress import progress
from lakemill_serving.interpret.activations import (
    REPLAYABLE,
    ActivationCache,
    Edits,
    last_stream,
    logit_difference,
    run,
)
from lakemill_serving.interpret.ioi_task import IoiBatch, batches, single_token_names
from lakemill_serving.interpret.network import Network
from lakemill_serving.interpret.report import Grid, InspectReport, ReportPart
from lakemill_serving.interpret.sentences import TEMPLATES, generate
from lakemill_serving.interpret.subject import Head, ModelSource, open_subject
from lakemill_serving.interpret.sweeps import Contrast, Receiver, patch_paths
from lakemill_serving.loading import ConfigSource

_FEWEST_PROMPTS = 2 * len(TEMPLATES)  # each template in both orders
_LEAST_ACCURACY = 0.75  # halfway from guessing to perfect
_STANDARD_ERRORS = 2
_LANDMARKS = ("IO", "S1", "S1+1", "S2")

CircuitNode = tuple[Head, str]  # a head at one of the task's positions


@dataclass(frozen=True)
class Role:
    """What a class of heads in the circuit is expected to do."""

    at: str  # the position at which such a head writes
    attends_to: str
    sign: int = -1  # of the change in logit difference when its path is cut


ROLES = {
    "name_mover": Role("END", "IO"),
    "negative_name_mover": Role("END", "IO", sign=+1),
    "backup_name_mover": Role("END", "IO"),
    "s_inhibition": Role("END", "S2"),
    "induction": Role("S2", "S1+1"),
    "duplicate_token": Role("S2", "S1"),
    "previous_token": Role("S1+1", "S1"),
}


class Evidence(ReportPart):
    head: str
    role: str | None  # None: its path matters, but it fits no class of this sweep
    sweep: str
    position: str
    effect: float  # the change in logit difference when the path is cut, as a share of the whole
    standard_error: float
    attends_to: str  # most, among the names and the token after the first subject
    attention: float


class Ioi(InspectReport):
    _template = "ioi.html"

    example: str
    prompts: int
    held_out_prompts: int
    threshold: float
    logit_difference: float  # this and the next five: on the held-out prompts
    standard_error: float
    accuracy: float
    circuit_logit_difference: float
    faithfulness: float
    empty_circuit_logit_difference: float
    heads: dict[str, list[str]]  # strongest first
    evidence: list[Evidence]
    sweeps: dict[str, Grid]  # every head's effect, [layer][head]

    def __str__(self) -> str:
        lines = [
            f"Logit difference {self.logit_difference:.2f} ± {self.standard_error:.2f}; right on {self.accuracy:.0%} "
            f"of {self.held_out_prompts} held-out prompts. The circuit alone keeps {self.faithfulness:.0%} of it."
        ]
        return "\n".join(lines + [f"  {role:<20} {', '.join(found) or 'none'}" for role, found in self.heads.items()])


@torch.no_grad()
def ioi(
    model: ModelSource, *, prompts: int = 48, threshold: float = 0.02, seed: int = 0, config: ConfigSource = None
) -> Ioi:
    """Find the circuit on `prompts` generated sentences, and judge it on three times as many others.

    A head joins when cutting its path moves the logit difference by at least `threshold` of the whole.
    """
    if prompts < _FEWEST_PROMPTS:
        raise UsageError(f"{prompts} prompts cannot cover the sentence templates. Use {_FEWEST_PROMPTS} or more.")
    if not 0 < threshold < 1:
        raise UsageError(f"The threshold is a share of the logit difference, not {threshold}. Use one such as 0.02.")
    subject = open_subject(model, config)
    network, names, rng = subject.network, single_token_names(subject), random.Random(seed)
    sentences = generate(prompts, list(names), rng)
    seen = {sentence.text for sentence in sentences}
    others = [sentence for sentence in generate(3 * prompts, list(names), rng) if sentence.text not in seen]
    discovery, held_out = batches(subject, sentences, names, rng), batches(subject, others, names, rng)

    whole = torch.cat([_score(network, batch) for batch in held_out])
    accuracy = (whole > 0).float().mean().item()
    if accuracy < _LEAST_ACCURACY or whole.mean() <= 0:
        raise UsageError(
            f"{subject.name} cannot do the indirect-object task: it prefers the right name in {accuracy:.0%} of "
            f"{len(whole)} sentences, where guessing gives 50% (logit difference {whole.mean():+.2f}), so there is no "
            "circuit to find. Try `inspect heads` on this model, or `inspect ioi` on a larger one."
        )
    search = _Search(network, discovery, threshold)
    search.trace_back()
    kept, empty = _circuit_alone(network, held_out, search.nodes)
    faithfulness = kept / whole.mean().item()
    classed = {found.head for found in search.evidence if found.role}
    unclassed = list(dict.fromkeys(found.head for found in search.evidence if found.head not in classed))
    warnings = []
    if not 0.5 <= faithfulness <= 1.5:
        warnings.append(
            f"These heads alone give {faithfulness:.0%} of the logit difference, so they are not the whole mechanism. "
            "A lower --threshold or more --prompts may find the rest."
        )
    return Ioi(
        model=subject.name,
        warnings=warnings,
        example=sentences[0].text,
        prompts=prompts,
        held_out_prompts=len(whole),
        threshold=threshold,
        logit_difference=whole.mean().item(),
        standard_error=whole.std().item() / len(whole) ** 0.5,
        accuracy=accuracy,
        circuit_logit_difference=kept,
        faithfulness=faithfulness,
        empty_circuit_logit_difference=empty,
        heads={role: [str(head) for head in found] for role, found in search.classes.items()} | {"other": unclassed},
        evidence=search.evidence,
        sweeps=search.sweeps,
    )


class _Search:
    """Finds the circuit's heads, one sweep of path patching at a time."""

    def __init__(self, network: Network, discovery: list[IoiBatch], threshold: float) -> None:
        self.nodes: set[CircuitNode] = set()
        self.classes: dict[str, list[Head]] = {role: [] for role in ROLES}
        self.evidence: list[Evidence] = []
        self.sweeps: dict[str, Grid] = {}
        self._network, self._batches, self._threshold = network, discovery, threshold
        self._contrasts = [
            Contrast(
                network, run(network, b.ids, (*REPLAYABLE, "pattern")), run(network, b.control_ids, ("z",)), b.answers
            )
            for b in discovery
        ]
        self._whole = torch.cat([contrast.unpatched for contrast in self._contrasts]).mean().abs()

    def trace_back(self) -> None:
        self._sweep("logits", ("name_mover", "negative_name_mover"))
        if movers := self._inputs("name_mover", "q"):
            self._sweep("name_mover_queries", ("s_inhibition",), movers, read_at="END")
        if inhibitors := self._inputs("s_inhibition", "v"):
            repetition = ("induction", "duplicate_token")
            self._sweep("s_inhibition_values", repetition, inhibitors, read_at="S2")
            self._sweep("s_inhibition_keys", repetition, self._inputs("s_inhibition", "k"))
        if induction := self._inputs("induction", "k"):
            self._sweep("induction_keys", ("previous_token",), induction, read_at="S2")
        if movers:
            self._knock_out(self.classes["name_mover"])
            self._sweep("logits_without_name_movers", ("backup_name_mover",))

    def _inputs(self, role: str, which: Literal["q", "k", "v"]) -> list[Receiver]:
        return [Receiver(head, which) for head in self.classes[role]]

    def _knock_out(self, heads: list[Head]) -> None:
        for index, (batch, contrast) in enumerate(zip(self._batches, self._contrasts, strict=True)):
            alive = ~_mask(self._network, batch, {(head, "END") for head in heads})
            base = run(self._network, batch.ids, (*REPLAYABLE, "pattern"), _ablation(alive, contrast.donor))
            self._contrasts[index] = replace(contrast, base=base)

    def _sweep(
        self, name: str, roles: tuple[str, ...], receivers: Sequence[Receiver] = (), read_at: str = "END"
    ) -> None:
        at = ROLES[roles[0]].at
        effects = self._effects(name, at, receivers, read_at)
        means, errors = effects.mean(-1), effects.std(-1) / effects.shape[-1] ** 0.5
        self.sweeps[name] = means.tolist()
        matters = (means.abs() >= self._threshold) & (means.abs() > _STANDARD_ERRORS * errors)
        heads = [Head(*index) for index in matters.nonzero().tolist()]
        for head in sorted(heads, key=lambda head: -abs(means[head].item())):
            if any(found.role and (found.head, found.position) == (str(head), at) for found in self.evidence):
                continue  # a head keeps the first class that it earns at a position
            self.nodes.add((head, at))
            effect, attention = means[head].item(), self._attention(head, at)
            favourite = max(attention, key=lambda position: attention[position])
            role = next((r for r in roles if ROLES[r].attends_to == favourite and ROLES[r].sign * effect > 0), None)
            if role:
                self.classes[role].append(head)
            self.evidence.append(
                Evidence(
                    head=str(head),
                    role=role,
                    sweep=name,
                    position=at,
                    effect=effect,
                    standard_error=errors[head].item(),
                    attends_to=favourite,
                    attention=attention[favourite],
                )
            )

    def _effects(self, name: str, at: str, receivers: Sequence[Receiver], read_at: str) -> Tensor:
        """Measure how cutting each head's path moves the logit difference, as a share of it: [layer, head, prompt]."""
        parts = []
        with progress(f"Paths to the {name.replace('_', ' ')}", len(self._batches)) as report:
            for batch, contrast in zip(self._batches, self._contrasts, strict=True):
                where, read_from = batch.positions[at], int(batch.positions[read_at][0])
                patched = [patch_paths(contrast, n, receivers, where, read_from) for n in range(self._network.layers)]
                parts.append(torch.stack(patched) - contrast.unpatched)
                report(len(parts))
        return torch.cat(parts, dim=-1) / self._whole

    def _attention(self, head: Head, at: str) -> dict[str, float]:
        """The head's mean attention from one position to each other position that the task turns on."""
        weights: dict[str, list[Tensor]] = {name: [] for name in _LANDMARKS if name != at}
        for batch, contrast in zip(self._batches, self._contrasts, strict=True):
            prompts = torch.arange(len(batch.ids))
            rows = contrast.base["pattern", head.layer][prompts, head.head, batch.positions[at]]
            for name, parts in weights.items():
                parts.append(rows[prompts, batch.positions[name]])
        return {name: torch.cat(parts).mean().item() for name, parts in weights.items()}


def _circuit_alone(network: Network, held_out: list[IoiBatch], circuit: set[CircuitNode]) -> tuple[float, float]:
    """The logit difference with every head outside the circuit mean-ablated, and with every head mean-ablated."""
    kept, empty = [], []
    with progress("Testing the circuit", len(held_out)) as report:
        for batch in held_out:
            control, alive = run(network, batch.control_ids, ("z",)), _mask(network, batch, circuit)
            kept.append(_score(network, batch, _ablation(alive, control)))
            # With no head alive, nothing reaches the last position: one sentence's stream is every sentence's.
            silent = run(network, batch.ids[:1], (), _ablation(torch.zeros_like(alive[:, :1]), control))
            empty.append(logit_difference(network, last_stream(network, silent), batch.answers))
            report(len(kept))
    return torch.cat(kept).mean().item(), torch.cat(empty).mean().item()


def _score(network: Network, batch: IoiBatch, edits: Edits | None = None) -> Tensor:
    return logit_difference(network, last_stream(network, run(network, batch.ids, (), edits)), batch.answers)


def _mask(network: Network, batch: IoiBatch, circuit: set[CircuitNode]) -> Tensor:
    """Mark each head of the circuit at its position: [layer, prompt, position, head, 1]."""
    mask = torch.zeros(network.layers, *batch.ids.shape, network.heads, 1, dtype=torch.bool)
    for (layer, head), at in circuit:
        mask[layer, torch.arange(len(batch.ids)), batch.positions[at], head] = True
    return mask


def _ablation(alive: Tensor, control: ActivationCache) -> Edits:
    """Replace what is not alive by its mean over the controls, which share the grammar and hold no answer."""

    def edit(layer: int, z: Tensor) -> Tensor:
        return torch.where(alive[layer], z, control["z", layer].mean(0))

    return {("z", layer): partial(edit, layer) for layer in range(len(alive))}
