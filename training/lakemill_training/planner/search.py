"""Which layouts of a number of GPUs fit, fastest first, and how long a sequence each can take. All by estimate."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from lakemill.config.training import Parallel
from lakemill.errors import UsageError
from lakemill_training.engine.checks import check_batch, check_model
from lakemill_training.parallel.divisors import divisors
from lakemill_training.parallel.layout import AXES
from lakemill_training.planner.estimate import estimate, estimated_peak
from lakemill_training.planner.workload import Workload

# Round figures for a node of H100s. Only their proportions matter, since they rank layouts and predict no time.
_FLOPS = 4e14
_WITHIN_NODE, _BETWEEN_NODES = 2e11, 2.5e10  # bytes a second that one GPU sends
_BUSY_TOKENS = 512  # a micro-batch of this many keeps a GPU half busy
_SLOWEST_AXIS = {"replicas": "data", "embedding": "pipeline"}
_LONGEST = 1 << 24


@dataclass(frozen=True)
class Option:
    work: Workload
    peak: int
    cost: float  # in proportion to a step's time


def _cost(work: Workload, ranks_per_node: int) -> float:
    """Estimate a step's time from its arithmetic, recomputation, pipeline bubble, and traffic with no overlap."""
    train, parallel = work.train, work.parallel
    flops = work.model.flops_per_token(train.seq_len) * train.seq_len * train.global_batch / parallel.ranks
    flops *= (4 / 3 if train.recompute else 1) * (
        1 + _BUSY_TOKENS * parallel.context / train.seq_len / train.micro_batch
    )
    fullest = math.ceil(work.model.layers / parallel.pipeline) * parallel.pipeline / work.model.layers
    seconds = flops * fullest / _FLOPS
    for group, size in estimate(work, 0).sent.items():
        spanned = math.prod(getattr(parallel, axis) for axis in AXES[AXES.index(_SLOWEST_AXIS.get(group, group)) :])
        seconds += size / (_WITHIN_NODE if spanned <= ranks_per_node else _BETWEEN_NODES)
    return seconds * (1 + (parallel.pipeline - 1) / work.micro_batches)


def _is_allowed(work: Workload) -> bool:
    try:
        check_batch(work.train, work.parallel)
        check_model(work.model, work.train, work.parallel)
    except UsageError:
        return False
    return True


def _layouts(work: Workload, gpus: int) -> Iterator[Workload]:
    """Every split of the GPUs that the model and the batch allow, with every way to save memory."""
    for tensor, context, pipeline in product(divisors(gpus), repeat=3):
        data, rest = divmod(gpus, tensor * context * pipeline)
        if rest or work.train.global_batch % data:
            continue
        sizes = {"tensor": tensor, "context": context, "pipeline": pipeline, "data": data}
        sequence = tensor > 1 and work.train.seq_len % (tensor * context) == 0
        zeros = (1, 2, 3) if data * context > 1 else (0,)  # stage 1 sends no more than stage 0
        for zero, recompute, micro_batch in product(zeros, (False, True), divisors(work.train.global_batch // data)):
            parallel = Parallel.model_validate(sizes | {"sequence": sequence, "zero": zero})
            changed = replace(work.with_train(recompute=recompute, micro_batch=micro_batch), parallel=parallel)
            if _is_allowed(changed):
                yield changed


def options(work: Workload, gpus: int, ranks_per_node: int) -> list[Option]:
    found = (Option(each, estimated_peak(each), _cost(each, ranks_per_node)) for each in _layouts(work, gpus))
    return sorted(found, key=lambda option: (option.cost, option.peak))


def fastest(ranked: list[Option], limit: float) -> list[Option]:
    """For each split of the GPUs, its fastest settings that fit."""
    best: dict[tuple[int, ...], Option] = {}
    for option in ranked:
        if option.peak <= limit:
            best.setdefault(tuple(getattr(option.work.parallel, axis) for axis in AXES), option)
    return list(best.values())


def longest(work: Workload, limit: float) -> int:
    """The longest sequence whose estimate is within `limit` bytes, or 0."""
    unit = math.lcm(work.parallel.context * work.parallel.tensor, 64)
    model = work.model
    most = model.positions if work.pretrained and model.traits.learned_positions else model.window or _LONGEST
    lengths = range(unit, most + 1, unit)
    return unit * bisect_right(lengths, limit, key=lambda length: estimated_peak(work.with_length(length)))
