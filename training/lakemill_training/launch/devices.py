"""Choosing a rank's device and precision, and joining the other ranks."""

import os
from contextlib import suppress

import torch
import torch.distributed as dist

from lakemill.config.training import Train
from lakemill.errors import UsageError
from lakemill_training.engine.job import Job, JobListener
from lakemill_training.parallel.collectives import all_reduce_
from lakemill_training.parallel.layout import rank_coordinates
from lakemill_training.parallel.mesh import Mesh


def uses_gpus(train: Train, ranks_here: int, gpus: int) -> bool:
    if train.device == "cuda" and gpus < ranks_here:
        raise UsageError(
            f"train.device is cuda, and the layout needs {ranks_here} GPU(s) on this machine, which has {gpus}. "
            "Use fewer ranks, or set train.device to auto."
        )
    return train.device != "cpu" and gpus >= ranks_here


def join(job: Job, meet: str, listener: JobListener) -> tuple[Mesh, torch.dtype]:
    """Join the other ranks, as torchrun's environment says. Returns the mesh, and the dtype to compute in."""
    rank, world, here = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    gpus = torch.cuda.device_count()
    cuda = uses_gpus(job.train, here, gpus)
    device = torch.device("cuda", rank_coordinates(job.parallel, here)[rank].gpu) if cuda else torch.device("cpu")
    if cuda:
        torch.cuda.set_device(device)
    if world > 1:
        dist.init_process_group("nccl" if cuda else "gloo", meet, world_size=world, rank=rank)

    precision = job.train.precision
    if precision == "auto":
        precision = "bf16" if cuda and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    if rank == 0:
        where = torch.cuda.get_device_name(device) if cuda else "CPU"
        why = f", since there are only {gpus} GPU(s)" if gpus and not cuda and job.train.device == "auto" else ""
        listener.note(f"Training in {precision} with {world} rank{'s' * (world > 1)} on {where}{why}.")
    mesh = Mesh.build(job.parallel, device).through_shared_memory()
    return mesh, torch.bfloat16 if precision == "bf16" else torch.float32


def leave(mesh: Mesh) -> None:
    """Wait for the others: rank 0 may still be publishing, and torchrun ends all ranks when one fails."""
    with suppress(RuntimeError):  # this rank's work is done, and a peer that has gone reports for itself
        all_reduce_(torch.zeros(1, device=mesh.device), mesh.world).item()
