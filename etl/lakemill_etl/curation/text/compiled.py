"""The numba decorator, the hash mixer and the hash set that the compiled loops share."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SCRAMBLE, _HALF = np.uint64(0xD6E8FEB86659FD93), np.uint64(32)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, and keep the machine code on disk for later processes."""
    options: dict[str, Any] = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return numba.njit(**options)(function)


@compiled
def mixed(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> _HALF)) * _SCRAMBLE
    value = (value ^ (value >> _HALF)) * _SCRAMBLE
    return value ^ (value >> _HALF)


def new_set(most: int) -> np.ndarray:
    """Allocate room for an open-addressed set of up to `most` hashes."""
    return np.empty(8 * most + 16, np.uint64)


@compiled
def emptied(slots: np.ndarray, most: int) -> int:
    """Clear just enough of a set for `most` hashes, and return the mask for `slot_of`."""
    size = 16
    while size < (4 if most < 1 << 14 else 2) * most:
        size *= 2
    for index in range(size):
        slots[index] = 0
    return size - 1


@compiled
def slot_of(slots: np.ndarray, mask: int, key: np.uint64) -> np.uint64:
    """Find the slot that holds a well-mixed, non-zero hash, or else the free slot for it."""
    index = (key >> np.uint64(8)) & np.uint64(mask)
    while slots[index] != 0 and slots[index] != key:
        index = (index + np.uint64(1)) & np.uint64(mask)
    return index
