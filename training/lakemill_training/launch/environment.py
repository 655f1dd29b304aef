"""The variables that every launcher gives its ranks. Allocators and thread pools read them only at start-up."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's limit, which the affinity does not show
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    return cores


def environment(ranks: int) -> dict[str, str]:
    """Build the environment for `ranks` ranks on this machine.

    The user's own settings win, except those that keep the ranks on loopback.
    """
    defaults = {
        "OMP_NUM_THREADS": str(max(1, _cores() // ranks)),
        # glibc would otherwise give each large tensor's pages back, and fault them in again on the next step.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": "8000000000",
    }
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # the newer name of the same setting
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # tensors of GBs would fragment the GPU
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    fixed = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    return defaults | dict(os.environ) | fixed
