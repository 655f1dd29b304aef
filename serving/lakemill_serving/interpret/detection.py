"""`inspect heads`: finding heads whose attention follows a target pattern."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lakemill.errors import UsageError
from lakemill_serving.interpret.activations import run
from lakemill_serving.interpret.report import Grid, InspectReport, ReportPart, by_head, largest
from lakemill_serving.interpret.subject import ModelSource, Subject, as_list, open_subject
from lakemill_serving.loading import ConfigSource

# [query][key], 1 where the head should look; or a function from a prompt's tokens to that.
TargetPattern: TypeAlias = ArrayLike | Callable[[list[str]], ArrayLike]

_MAJORITY = 0.5
_SEQUENCES, _PERIOD = 8, 50


def _previous_token(ids: Tensor) -> Tensor:
    return torch.ones(len(ids) - 1).diag(-1).bool()


def _duplicate_token(ids: Tensor) -> Tensor:
    return (ids[:, None] == ids).tril(-1)


def _induction(ids: Tensor) -> Tensor:
    return _duplicate_token(ids).roll(1, dims=1)


_PATTERNS = {"previous_token": _previous_token, "duplicate_token": _duplicate_token, "induction": _induction}


class Detection(ReportPart):
    scores: Grid  # [layer][head]: the share of attention that lands on the target
    chance: float  # the score of a head that spreads its attention evenly
    ranking: list[str]
    detected: list[str]


class Heads(InspectReport):
    _template = "heads.html"

    prompts: list[str]  # empty for repeated random tokens
    patterns: dict[str, Detection]

    def __str__(self) -> str:
        lines = []
        for name, found in self.patterns.items():
            best = largest(by_head(found.scores), len(found.detected) or 1)
            listed = ", ".join(f"{head} ({score:.2f})" for head, score in best)
            lines.append(f"{name:<16} {listed if found.detected else 'none; the nearest is ' + listed}")
        return "\n".join(lines)


@torch.no_grad()
def heads(
    model: ModelSource,
    *,
    patterns: str | Sequence[str] = (),
    prompts: str | Sequence[str] = (),
    target: TargetPattern | None = None,
    seed: int = 0,
    config: ConfigSource = None,
) -> Heads:
    """Score every head against `patterns` and your own `target`, on `prompts` or else on repeated random tokens."""
    asked = [name.replace("-", "_") for name in as_list(patterns)]
    if unknown := [name for name in asked if name not in _PATTERNS]:
        raise UsageError(f"There is no pattern {unknown[0]!r}. Use {', '.join(_PATTERNS)}, or your own with --target.")
    texts = as_list(prompts)
    if not (target is None or callable(target) or texts):
        raise UsageError("A target matrix describes the tokens of a prompt. Give that prompt with --prompt.")
    subject = open_subject(model, config)
    sequences = [torch.tensor(subject.encode(text)) for text in texts] or _repeated_random_tokens(subject, seed)
    names = asked or (list(_PATTERNS) if target is None else [])
    masks = {name: [_PATTERNS[name](ids) for ids in sequences] for name in names}
    if target is not None:
        masks["target"] = [_users_mask(target, subject.pieces(ids.tolist())) for ids in sequences]

    absent = [name for name, each in masks.items() if not any(mask.any() for mask in each)]
    problems = [f"The pattern {name} occurs nowhere in these prompts, so it has no score." for name in absent]
    if absent and (asked or len(absent) == len(masks)):
        raise UsageError(f"{problems[0]} Use prompts in which it occurs, such as text that repeats itself.")
    found = _detect(subject, sequences, {name: each for name, each in masks.items() if name not in absent})
    return Heads(model=subject.name, warnings=problems, prompts=texts, patterns=found)


def head_scores(model: Any, tokenizer: Any) -> dict[str, float]:
    """The built-in patterns' scores as MLflow metrics. Models with one tokenizer are scored on the same tokens."""
    metrics: dict[str, float] = {}
    for name, found in heads((model, tokenizer)).patterns.items():
        scores = by_head(found.scores)
        summary = {"best": max(scores.values()), "detected": float(len(found.detected))}
        metrics |= {f"heads/{name}/{key}": value for key, value in (summary | scores).items()}
    return metrics


def _repeated_random_tokens(subject: Subject, seed: int) -> list[Tensor]:
    """Draw random tokens and repeat them, so that a head's score cannot come from what the words mean."""
    tokenizer, network = subject.tokenizer, subject.network
    ordinary = np.setdiff1d(np.arange(min(len(tokenizer), len(network.unembedding))), tokenizer.all_special_ids)
    # Idle heads rest on the first token, so it should not be a target of repetition.
    opening = [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None][:1]
    period = min(_PERIOD, (network.context - 1) // 2, len(ordinary))
    random = np.random.default_rng(abs(seed))
    return [
        torch.tensor(opening + 2 * random.choice(ordinary, period, replace=False).tolist()) for _ in range(_SEQUENCES)
    ]


def _users_mask(target: TargetPattern, tokens: list[str]) -> Tensor:
    value, size = target(tokens) if callable(target) else target, len(tokens)
    try:
        matrix = np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        matrix = np.empty(0)
    if matrix.shape != (size, size) or not np.isin(matrix, (0, 1)).all():
        raise UsageError(
            f"The target must be {size} rows (queries) of {size} zeros and ones (keys), for the tokens {tokens}."
        )
    if np.triu(matrix, 1).any():
        raise UsageError("The target has a 1 above its diagonal, and no head sees later tokens. Rows are queries.")
    return torch.tensor(matrix).bool()


def _detect(subject: Subject, sequences: list[Tensor], masks: dict[str, list[Tensor]]) -> dict[str, Detection]:
    network = subject.network
    totals = {name: torch.zeros(network.layers, network.heads) for name in masks}

    def add(index: int, layer: int, pattern: Tensor) -> Tensor:
        for name, each in masks.items():
            totals[name][layer] += pattern[0][:, each[index]].sum(-1)
        return pattern

    for index, ids in enumerate(sequences):
        run(network, ids[None], (), {("pattern", n): partial(add, index, n) for n in range(network.layers)})

    found = {}
    for name, each in masks.items():
        queries = sum(int(mask.any(1).sum()) for mask in each)
        chance = sum(float((mask.sum(1) / torch.arange(1, len(mask) + 1)).sum()) for mask in each) / queries
        grid = (totals[name] / queries).tolist()
        scores = by_head(grid)
        ranking = sorted(scores, key=lambda head: -scores[head])
        # More than half of the way from even attention to perfect, so that a broad target flatters no head.
        detected = [head for head in ranking if chance < 1 and scores[head] > chance + _MAJORITY * (1 - chance)]
        found[name] = Detection(scores=grid, chance=chance, ranking=ranking, detected=detected)
    return found
