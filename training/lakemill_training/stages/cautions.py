"""What `prepare` warns of: a rate that would wreck pretrained weights, and a model too large to be scored."""

import os
from collections.abc import Iterator

import psutil

from lakemill.config import Config
from lakemill.orchestration.placement import scoring_size
from lakemill_training.models.architecture import Architecture
from lakemill_training.planner.machine import USABLE, find_machine, gpus_here
from lakemill_training.planner.workload import GIB, size_text


def adapting_rate(model: Architecture) -> float:
    """Suggest a peak rate for adapting pretrained weights. Wider models are trained, and adapted, at lower ones."""
    return 5e-5 if model.hidden <= 1024 else 3e-5 if model.hidden <= 2048 else 1e-5


def cautions(config: Config, model: Architecture) -> Iterator[str]:
    if config.model.from_ and config.train.lr > 10 * (rate := adapting_rate(model)):
        yield (
            f"train.lr is {config.train.lr:g}, a learning rate that can wreck the pretrained weights of "
            f"{config.model.from_} within a few steps. Set train.lr to about {rate:.1e}."
        )
    room, where, on_gpu = _scoring_memory(config)
    needed = model.parameters * {"fp32": 4, "bf16": 2, "auto": 2 if on_gpu else 4}[config.evaluate.precision]
    if needed > USABLE * room:
        yield (
            f"The model will probably be too large to score, and so to promote: its weights take {size_text(needed)}, "
            f"and `evaluate` has {size_text(room)} ({where}). On a cluster, raise evaluate.gpus or cluster.memory_gib, "
            "and deploy again. On a CPU, evaluate.precision: bf16 halves the need."
        )


def _scoring_memory(config: Config) -> tuple[float, str, bool]:
    """Return the bytes that scoring has for weights, where they are, and whether that is on GPUs."""
    if "AWS_BATCH_JOB_ID" in os.environ:  # there each stage is a job; anywhere else, `evaluate` runs where this does
        if gpus := scoring_size(config).gpus:
            machine = find_machine(config, gpus)
            return gpus * machine.memory, f"{gpus} GPU(s) of an assumed {size_text(machine.memory)}", True
        return config.cluster.memory_gib * GIB, "cluster.memory_gib", False
    if here := gpus_here():
        return sum(here), f"this machine's {len(here)} GPU(s)", True
    total = psutil.virtual_memory().total
    if "KUBERNETES_SERVICE_HOST" in os.environ and config.cluster.image:  # a pod sees its node's memory, not its limit
        return min(total, config.cluster.memory_gib * GIB), "this pod, which has no GPU", False
    return total, "this machine, which has no GPU", False
