"""From each source's documents to weighted streams and phases, refusing a plan that cannot be carried out."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping

from lakemill.config.training import Train
from lakemill.errors import UsageError
from lakemill.indexed.plan import REPLAY, DataPlan, LaterPhase, Part, Stream

log = logging.getLogger(__name__)

Parts = Mapping[str, list[Part]]  # by source
Weights = Mapping[str, float | None]  # by source. None stands for its share of the tokens


def mix(
    new: Parts,
    old: Parts,
    weights: Weights,
    replay: float,
    train: Train,
    validation: list[Part],
    padding: Callable[[list[Part]], int] = lambda parts: 0,
) -> DataPlan:
    """Plan a run that draws the share `replay` of its samples from `old` documents, and the rest from `new` ones.

    `old` holds the documents that a parent model has had, and is empty for a model without one. `padding` counts the
    empty positions that an epoch of some conversations has.
    """

    def stream(name: str, source: str, parts: list[Part]) -> Stream:
        found = Stream(name=name, source=source, weight=1.0, parts=parts)
        return found.model_copy(update={"padding": padding(parts)}) if found.packed else found

    streams = [
        stream(source + suffix, source, parts[source])
        for parts, suffix in ((new, ""), (old, REPLAY))
        for source in sorted(parts)
    ]
    streams = [each for each in streams if each.tokens]
    phases = [{k: v for k, v in each.weights.items() if v} if each.weights else weights for each in train.phases]
    for number, theirs in enumerate(phases or [weights]):
        _check(streams, theirs, train.seq_len, f" of train.phases[{number}]" * bool(phases))
    columns = [_stream_weights(streams, theirs, replay) for theirs in phases or [weights]]
    read = [each for each in streams if any(column[each.name] for column in columns)]
    steps = _steps(train, read, replay)
    text, chat = ([part for part in validation if bool(part.mask_id) == is_chat] for is_chat in (False, True))
    return DataPlan(
        seed=train.seed,
        seq_len=train.seq_len,
        global_batch=train.global_batch,
        steps=steps,
        streams=[each.model_copy(update={"weight": columns[0][each.name]}) for each in read],
        later_phases=[
            LaterPhase(first_step=first, weights=[column[each.name] for each in read])
            for first, column in zip(_first_steps(train, steps), columns[1:], strict=True)
        ],
        validation=stream("validation", "", text) if sum(part.tokens for part in text) > 1 else None,
        validation_chat=stream("validation", "", chat) if chat else None,
    )


def _stream_weights(streams: list[Stream], weights: Weights, replay: float) -> dict[str, float]:
    """Give each stream its share of one phase's samples. A source that `weights` leaves out has none."""
    new, old = ([s for s in streams if s.source in weights and s.is_replay == kind] for kind in (False, True))
    replay = 1.0 if not new else replay if old else 0.0
    shares = dict.fromkeys((each.name for each in streams), 0.0)
    for some, share in ((new, 1 - replay), (old, replay)):
        raw = {s.name: weights[s.source] or s.positions / sum(each.positions for each in some) for s in some}
        shares |= {name: share * weight / sum(raw.values()) for name, weight in raw.items()}
    return shares


def _steps(train: Train, streams: list[Stream], replay: float) -> int:
    """`train.epochs` counts the new tokens, with replay on top of them. If there are none, it counts the old ones."""
    if not train.epochs:
        return train.steps
    new, old = (sum(each.positions for each in streams if each.is_replay == kind) for kind in (False, True))
    tokens = new / (1 - replay) if new and old else new + old
    return math.ceil(train.epochs * tokens / (train.global_batch * train.seq_len))


def _first_steps(train: Train, steps: int) -> list[int]:
    """Find where each phase but the first begins. A last phase of `decay_share` begins exactly with the decay."""
    shares = [phase.share for phase in train.phases]
    if len(shares) > steps:
        raise UsageError(f"train.phases has {len(shares)} phases, and the run {steps} step(s). Make it longer.")
    firsts = [steps + 1]
    for number in range(len(shares) - 1, 0, -1):  # each phase gets a step at least
        firsts.insert(0, min(max(steps - round(steps * math.fsum(shares[number:])), number) + 1, firsts[0] - 1))
    return firsts[:-1]


def _check(streams: list[Stream], weights: Weights, seq_len: int, phase: str) -> None:
    own = {source: [each for each in streams if each.source == source] for source in weights}
    tokens = {source: sum(each.tokens for each in theirs) for source, theirs in own.items()}
    # A conversation fills a sequence by itself, with padding.
    enough = {source: tokens[source] > seq_len or any(each.packed for each in own[source]) for source in own}
    if (total := sum(tokens.values())) <= seq_len and not any(enough.values()):
        raise UsageError(
            f"The sources{phase} have {total:,} training tokens in all, and one sequence takes {seq_len + 1:,}. "
            "Add documents, or lower train.seq_len or curate.validation_fraction."
        )
    for source, count in tokens.items():
        if weights[source] and not enough[source]:
            raise UsageError(
                f'Source "{source}"{phase} has a weight, but only {count:,} training tokens, and one sequence takes '
                f"{seq_len + 1:,}. Add documents, remove its weight, or lower train.seq_len."
            )
        if not count:
            log.warning('Source "%s" has no training documents.', source)


def unphased(train: Train, sources: list[str]) -> Iterator[str]:
    """Word the sources that no phase reads."""
    for source in sources if train.phases else ():
        if all(phase.weights and not phase.weights.get(source) for phase in train.phases):
            yield f'No phase gives source "{source}" a weight, so it is scored and never trained on.'


def describe(plan: DataPlan) -> None:
    total = plan.steps * plan.global_batch
    for stream, draws in zip(plan.streams, plan.draws(), strict=True):
        epochs = draws * plan.seq_len / stream.positions
        log.info(
            "%s: %s tokens, %.1f%% of samples, %.4g epochs%s",
            stream.name,
            f"{stream.tokens:,}",
            100 * draws / total,
            epochs,
            f", packed {stream.tokens / stream.positions:.1%} full" * stream.packed,
        )
        if not draws:
            log.warning(
                'Source "%s" is too light to get one of the %s samples. Raise its weight, or train.steps.',
                stream.name,
                f"{total:,}",
            )
    for number, phase in enumerate(plan.later_phases, 2):
        shares = (f"{s.name} {weight:.0%}" for s, weight in zip(plan.streams, phase.weights, strict=True) if weight)
        log.info("Phase %d begins at step %s: %s", number, f"{phase.first_step:,}", ", ".join(shares))
