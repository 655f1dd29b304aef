"""From each source's documents to weighted streams, refusing a plan that cannot be carried out."""

import logging
import math
from collections.abc import Mapping

from lakemill.config.training import Train
from lakemill.errors import UsageError
from lakemill.indexed.plan import REPLAY, DataPlan, Part, Stream

log = logging.getLogger(__name__)

Parts = Mapping[str, list[Part]]  # by source
Weights = Mapping[str, float | None]


def _tokens(parts: Parts) -> dict[str, int]:
    return {source: sum(part.tokens for part in theirs) for source, theirs in parts.items()}


def _streams(parts: Parts, weights: Weights, share: float, suffix: str) -> list[Stream]:
    """Make one stream of each source. A source without a weight is weighted by its share of the tokens."""
    tokens = {source: count for source, count in sorted(_tokens(parts).items()) if count}
    raw = {source: weights.get(source) or count / sum(tokens.values()) for source, count in tokens.items()}
    return [
        Stream(name=source + suffix, source=source, weight=share * weight / sum(raw.values()), parts=parts[source])
        for source, weight in raw.items()
    ]


def mix(new: Parts, old: Parts, weights: Weights, replay: float, train: Train, validation: list[Part]) -> DataPlan:
    """Plan a run that draws the share `replay` of its samples from `old` documents, and the rest from `new` ones.

    `old` holds the documents that a parent model has had, and is empty for a model without one.
    """
    _check({source: [*new.get(source, []), *old.get(source, [])] for source in weights}, weights, train.seq_len)
    if not any(_tokens(new).values()):
        replay = 1.0
    elif not any(_tokens(old).values()):
        replay = 0.0
    streams = _streams(new, weights, 1 - replay, "") + _streams(old, weights, replay, REPLAY)
    held_out = Stream(name="validation", source="", weight=1.0, parts=validation)
    return DataPlan(
        seed=train.seed,
        seq_len=train.seq_len,
        global_batch=train.global_batch,
        steps=_steps(train, new, old, replay),
        streams=[stream for stream in streams if stream.weight],
        validation=held_out if held_out.tokens > 1 else None,
    )


def _steps(train: Train, new: Parts, old: Parts, replay: float) -> int:
    """`train.epochs` counts the new tokens, with replay on top of them. If there are none, it counts the old ones."""
    if not train.epochs:
        return train.steps
    tokens = sum(_tokens(new).values()) / (1 - replay) if replay < 1 else sum(_tokens(old).values())
    return math.ceil(train.epochs * tokens / (train.global_batch * train.seq_len))


def _check(parts: Parts, weights: Weights, seq_len: int) -> None:
    tokens = _tokens(parts)
    if (total := sum(tokens.values())) <= seq_len:
        raise UsageError(
            f"The sources have {total:,} training tokens in all, and one sequence takes {seq_len + 1:,}. "
            "Add documents, or lower train.seq_len or curate.validation_fraction."
        )
    for source, count in tokens.items():
        if count <= seq_len and weights[source]:
            raise UsageError(
                f'Source "{source}" has a weight, but only {count:,} training tokens, and one sequence takes '
                f"{seq_len + 1:,}. Add documents, remove its weight, or lower train.seq_len."
            )
        if not count:
            log.warning('Source "%s" has no training documents.', source)


def describe(plan: DataPlan) -> None:
    total = plan.steps * plan.global_batch
    for stream, draws in zip(plan.streams, plan.draws(), strict=True):
        epochs = draws * plan.seq_len / stream.tokens
        log.info(
            "%s: %s tokens, %.1f%% of samples, %.4g epochs",
            stream.name,
            f"{stream.tokens:,}",
            100 * draws / total,
            epochs,
        )
        if not draws:
            log.warning(
                'Source "%s" is too light to get one of the %s samples. Raise its weight, or train.steps.',
                stream.name,
                f"{total:,}",
            )
