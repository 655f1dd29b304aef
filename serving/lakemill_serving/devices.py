"""Choosing the precision that a model runs in, and the GPUs that hold it."""

from collections.abc import Mapping
from typing import Any

import torch

from lakemill.config.evaluation import Precision
from lakemill.errors import UsageError

_WEIGHTS_SHARE = 0.85  # of a GPU's free memory; the rest is for activations, logits and KV caches
_GIB = 1 << 30


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def dtype_for(precision: Precision, device: str) -> torch.dtype:
    if precision == "auto":
        has_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float32
    return torch.bfloat16 if precision == "bf16" else torch.float32


def free_gpu_memory() -> dict[int, int]:
    """Map each GPU to its free bytes, after giving back what models that are gone had held."""
    torch.cuda.empty_cache()
    return {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())}


def placement(name: str, weight_bytes: int, free: Mapping[int, int]) -> dict[str, Any]:
    """Return the options with which `from_pretrained` loads weights straight to as few GPUs as hold them."""
    room: dict[int, int] = {}
    for gpu in sorted(free, key=lambda gpu: -free[gpu]):
        room[gpu] = int(_WEIGHTS_SHARE * free[gpu])
        if sum(room.values()) >= weight_bytes:
            return {"device_map": {"": gpu}} if len(room) == 1 else {"device_map": "balanced", "max_memory": room}
    raise too_large(name, weight_bytes, free)


def too_large(name: str, weight_bytes: int, free: Mapping[int, int]) -> UsageError:
    return UsageError(
        f"{name} has {weight_bytes / _GIB:,.1f} GiB of weights, which do not fit, with room to run, in the "
        f"{sum(free.values()) / _GIB:,.1f} GiB that are free on {len(free)} GPU(s). Use more GPUs (on a cluster, raise "
        'evaluate.gpus), or the CPU by setting CUDA_VISIBLE_DEVICES="".'
    )
