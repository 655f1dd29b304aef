"""The memory that each rank would have. It asks nvidia-smi and not torch, which takes seconds to import."""

import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass

import psutil

from lakemill.config import Config
from lakemill_training.planner.workload import GIB

USABLE = 0.9  # the rest goes to the CUDA context, NCCL's buffers and the allocator's gaps
_ASSUMED_GIB = 80
_ASSUMED_RANKS_PER_NODE = 8


@dataclass(frozen=True)
class Machine:
    gpu: bool
    memory: float  # bytes for each rank
    ranks_per_node: int
    source: str  # where `memory` comes from

    @property
    def usable(self) -> float:
        return USABLE * self.memory

    def itemsize(self, config: Config) -> int:
        return {"fp32": 4, "bf16": 2, "auto": 2 if self.gpu else 4}[config.train.precision]


def gpus_here() -> list[int]:
    """Each GPU's bytes."""
    if program := shutil.which("nvidia-smi"):
        query = [program, "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        with suppress(subprocess.SubprocessError, OSError, ValueError):
            return [int(mib) << 20 for mib in subprocess.check_output(query, timeout=10).split()]
    return []


def find_machine(config: Config, gpus: int | None = None, gpu_memory_gib: float | None = None) -> Machine:
    """The GPUs that the options describe, or else whatever the config would train on."""
    ranks, train, local = config.parallel.ranks, config.train, config.train.launcher == "local"
    here = gpus_here() if local else []
    wanted = gpus or gpu_memory_gib or train.device == "cuda"
    gpu = bool(wanted) or (train.device == "auto" and (not local or len(here) >= ranks))
    if not local:
        per_node = max(ranks // config.cluster.nodes, 1)
    else:
        per_node = (len(here) or _ASSUMED_RANKS_PER_NODE) if gpu else ranks
    if gpu_memory_gib:
        return Machine(True, gpu_memory_gib * GIB, per_node, "--gpu-memory")
    if gpu and here:
        return Machine(True, min(here), per_node, "this machine's GPUs")
    if gpu:
        return Machine(True, _ASSUMED_GIB * GIB, per_node, "assumed; set --gpu-memory")
    if local:
        return Machine(False, psutil.virtual_memory().total / ranks, per_node, "a rank's share of this machine")
    return Machine(False, config.cluster.memory_gib * GIB / per_node, per_node, "cluster.memory_gib")
