"""Which rank does what. Plain arithmetic, so that it can be asked without torch."""

import math
from dataclasses import dataclass

import numpy as np

from lakemill.config.training import Parallel

# Slowest first, as in Megatron-LM: the groups that talk most get adjacent ranks, and so share a node.
AXES = ("pipeline", "data", "context", "tensor")


@dataclass(frozen=True)
class RankCoordinates:
    """A rank's place in the layout and in the cluster."""

    rank: int
    node: int
    gpu: int
    pipeline: int
    data: int
    context: int
    tensor: int


def _grid(parallel: Parallel) -> np.ndarray:
    return np.arange(parallel.ranks).reshape([getattr(parallel, axis) for axis in AXES])


def rank_groups(parallel: Parallel, *axes: str) -> list[list[int]]:
    """The sets of ranks that differ only along these axes."""
    moved = np.moveaxis(_grid(parallel), [AXES.index(axis) for axis in axes], range(-len(axes), 0))
    return moved.reshape(-1, math.prod(getattr(parallel, axis) for axis in axes)).tolist()


def embedding_groups(parallel: Parallel) -> list[list[int]]:
    """The first and last stage of each pipeline, which both hold a tied embedding."""
    return [sorted({ranks[0], ranks[-1]}) for ranks in rank_groups(parallel, "pipeline")]


def rank_coordinates(parallel: Parallel, ranks_per_node: int) -> list[RankCoordinates]:
    """Place every rank in the layout and on a node. Nodes fill in rank order, as torchrun numbers them."""
    return [
        RankCoordinates(int(rank), *divmod(int(rank), ranks_per_node), *place)
        for place, rank in np.ndenumerate(_grid(parallel))
    ]


def stage_layers(layers: int, stages: int, stage: int) -> range:
    """The layers that a pipeline stage holds.

    Spare layers go to the stages before the last, latest first: the last also computes the logits, and the earliest
    hold the most activations.
    """
    share, spare = divmod(layers, stages)
    sizes = [share + (stages - 1 - spare <= index < stages - 1) for index in range(stages)]
    return range(sum(sizes[:stage]), sum(sizes[: stage + 1]))
