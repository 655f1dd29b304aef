"""`inspect patch`: which activations carry the difference between a clean prompt and a corrupted one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor

from lakemill.errors import UsageError
from lakemill.progress import progress
from lakemill_serving.interpret.activations import last_stream, logit_difference, run
from lakemill_serving.interpret.report import Grid, InspectReport, by_head, largest
from lakemill_serving.interpret.subject import ModelSource, Subject, as_list, open_subject
from lakemill_serving.interpret.sweeps import Contrast, Receiver, patch_heads, patch_mlp, patch_paths, patch_residual
from lakemill_serving.loading import ConfigSource

_SWEEPS: dict[str, Callable[[Contrast, int], Tensor]] = {
    "residual": patch_residual,
    "heads": patch_heads,
    "mlps": patch_mlp,
}
_SMALLEST_GAP = 0.01  # logits: a change of 1% in the odds of the two answers


class Patching(InspectReport):
    _template = "patch.html"

    clean_tokens: list[list[str]]
    corrupted_tokens: list[list[str]]
    answers: list[tuple[str, str]]
    clean_logit_difference: float
    corrupted_logit_difference: float
    noise: bool
    path_to: list[str]
    # Each is the share of the way from the patched run's own logit difference to the other run's.
    residual: Grid | None = None  # [layer][position]
    heads: Grid | None = None  # [layer][head]
    mlps: Grid | None = None  # [layer][position]
    paths: Grid | None = None  # [layer][head]

    def __str__(self) -> str:
        lines = [
            f"Logit difference: {self.clean_logit_difference:+.3f} clean, {self.corrupted_logit_difference:+.3f} "
            f"corrupted. Share of that gap that one patch {'destroys' if self.noise else 'restores'}:"
        ]
        for name, grid in (("heads", self.heads), ("paths", self.paths)):
            if grid:
                lines.append(f"  {name:<9}" + ", ".join(f"{h} {v:+.0%}" for h, v in largest(by_head(grid), 6)))
        for name, grid in (("residual", self.residual), ("mlps", self.mlps)):
            if grid:
                cells = {
                    f"layer {layer} at {self.clean_tokens[0][position]!r} ({position})": value
                    for layer, row in enumerate(grid)
                    for position, value in enumerate(row)
                }
                lines.append(f"  {name:<9}" + ", ".join(f"{cell} {v:+.0%}" for cell, v in largest(cells, 3)))
        return "\n".join(lines)


@torch.no_grad()
def patch(
    model: ModelSource,
    clean: str | Sequence[str],
    corrupted: str | Sequence[str],
    *,
    answer: str | Sequence[str],
    against: str | Sequence[str],
    over: str | Sequence[str] = (),
    path_to: str | Sequence[str] = (),
    noise: bool = False,
    config: ConfigSource = None,
) -> Patching:
    """Run the corrupted prompt with one activation at a time taken from the clean one (the reverse with `noise`).

    `over` chooses among "residual", "heads" and "mlps". `path_to` asks for path patching from every head to "logits",
    or to head inputs such as "9.9:q". With neither, all of `over` is swept. Several pairs of prompts are averaged.
    """
    cleans, corrupteds, targets = as_list(clean), as_list(corrupted), as_list(path_to)
    pairs = _answer_pairs(cleans, corrupteds, as_list(answer), as_list(against))
    names = as_list(over) or ([] if targets else list(_SWEEPS))
    if unknown := [name for name in names if name not in _SWEEPS]:
        raise UsageError(f"Cannot patch over {unknown[0]!r}. Use {', '.join(_SWEEPS)}, or --path-to for paths.")
    subject = open_subject(model, config)
    network, sweeps = subject.network, {name: _SWEEPS[name] for name in names}
    if targets:
        sweeps["paths"] = partial(patch_paths, receivers=_receivers(subject, targets))
    clean_ids, corrupted_ids = _aligned(subject, cleans, corrupteds)
    answers = torch.tensor([subject.answers(prompt, *pair) for prompt, pair in zip(cleans, pairs, strict=True)])

    caches = [run(network, torch.tensor(ids)) for ids in (clean_ids, corrupted_ids)]
    high, low = (logit_difference(network, last_stream(network, cache), answers).mean().item() for cache in caches)
    warnings = [*subject.spacing_warnings(cleans[0], *pairs[0]), *_check_gap(subject, high, low)]
    base, donor = caches if noise else caches[::-1]
    own, other = (high, low) if noise else (low, high)
    contrast = Contrast(network, base, donor, answers)
    grids: dict[str, Grid] = {name: [] for name in sweeps}
    with progress("Patching layers", network.layers) as report:
        for layer in range(network.layers):
            for name, sweep in sweeps.items():
                grids[name].append(((sweep(contrast, layer) - contrast.unpatched).mean(-1) / (other - own)).tolist())
            report(layer + 1)
    return Patching(
        model=subject.name,
        warnings=warnings,
        clean_tokens=[subject.pieces(ids) for ids in clean_ids],
        corrupted_tokens=[subject.pieces(ids) for ids in corrupted_ids],
        answers=pairs,
        clean_logit_difference=high,
        corrupted_logit_difference=low,
        noise=noise,
        path_to=targets,
        **grids,
    )


def _answer_pairs(clean: list[str], corrupted: list[str], right: list[str], wrong: list[str]) -> list[tuple[str, str]]:
    count = len(clean)
    if not count or len(corrupted) != count:
        raise UsageError(f"There are {count} clean and {len(corrupted)} corrupted prompts. Give them in pairs.")
    if not {len(right), len(wrong)} <= {1, count}:
        raise UsageError(f"Give --answer and --against once, or once for each pair of prompts ({count}).")
    return [(right[index % len(right)], wrong[index % len(wrong)]) for index in range(count)]


def _aligned(subject: Subject, cleans: list[str], corrupteds: list[str]) -> tuple[list[list[int]], list[list[int]]]:
    clean_ids = [subject.encode(text, "The clean prompt") for text in cleans]
    corrupted_ids = [subject.encode(text, "The corrupted prompt") for text in corrupteds]
    for clean, corrupted in zip(clean_ids, corrupted_ids, strict=True):
        if len(clean) != len(corrupted):
            raise UsageError(
                f"The clean prompt is {len(clean)} tokens and the corrupted one is {len(corrupted)}, so their "
                "positions do not line up. Reword one until they have the same length.\n"
                f"  clean:     {subject.pieces(clean)}\n  corrupted: {subject.pieces(corrupted)}"
            )
        if clean == corrupted:
            raise UsageError("The clean and corrupted prompts are the same. Change the word that decides the answer.")
    if len({len(ids) for ids in clean_ids}) > 1:
        lengths = ", ".join(str(len(ids)) for ids in clean_ids)
        raise UsageError(f"The pairs have {lengths} tokens, and are averaged by position. Give pairs of one length.")
    return clean_ids, corrupted_ids


def _receivers(subject: Subject, targets: list[str]) -> list[Receiver]:
    if targets == ["logits"]:
        return []
    receivers = []
    for target in targets:
        name, _, inputs = target.partition(":")
        if not inputs or set(inputs) - set("qkv"):
            raise UsageError(
                f"Cannot patch a path to {target!r}. Give either logits alone, or heads with their inputs: "
                "LAYER.HEAD:q, :k, :v or :qkv."
            )
        head = subject.head(name)
        if head.layer == 0:
            raise UsageError(f"No head comes before {head}, so no path leads to it. Choose a head of a later layer.")
        receivers += [Receiver(head, cast(Literal["q", "k", "v"], letter)) for letter in inputs]
    return receivers


def _check_gap(subject: Subject, clean: float, corrupted: float) -> list[str]:
    if abs(clean - corrupted) < _SMALLEST_GAP:
        raise UsageError(
            f"{subject.name} cannot tell these prompts apart: the logit difference is {clean:+.3f} on the clean one "
            f"and {corrupted:+.3f} on the corrupted one, so patching has nothing to explain. Use prompts on which "
            "its answer changes."
        )
    if clean < corrupted:
        return ["The model does not do this task: the corrupted prompt favours the answer more than the clean one."]
    if clean <= 0:
        return ["The model gets the clean prompt wrong, so the patches show only what makes it less wrong."]
    return []
