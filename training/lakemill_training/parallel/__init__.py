"""Layers that are split among the ranks of a process group, after Megatron-LM. The submodules are internal."""

from lakemill_training.parallel.layers import (
    ColumnParallelLinear,
    ParallelFFN,
    RowParallelLinear,
    VocabParallelEmbedding,
)

__all__ = ["ColumnParallelLinear", "ParallelFFN", "RowParallelLinear", "VocabParallelEmbedding"]
