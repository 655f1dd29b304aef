"""Layers that are split among the ranks of a process group, after Megatron-LM. The submodules are internal.

The layers load on first use, so that `layout`, `boxes`, `divisors` and `tiling` can be imported without torch.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lakemill_training.parallel.layers import (
        ColumnParallelLinear,
        ParallelFFN,
        RowParallelLinear,
        VocabParallelEmbedding,
    )

__all__ = ["ColumnParallelLinear", "ParallelFFN", "RowParallelLinear", "VocabParallelEmbedding"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lakemill_training.parallel import layers

    return getattr(layers, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
