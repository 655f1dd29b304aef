"""Real gloo ranks for the memory benchmarks."""

import multiprocessing
import os
import sys
import tempfile

import torch
import torch.distributed as dist


def _rank(rank, world, meet, function, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meet, world_size=world, rank=rank)
    result = function(*arguments)
    dist.barrier()
    return result


def on_ranks(world, function, *arguments):
    """Each rank's result."""
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "KINETO_LOG_LEVEL": "6"}
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("fork").Pool(world) as pool:
        jobs = [(rank, world, f"file://{scratch}/meet", function, arguments) for rank in range(world)]
        return pool.starmap(_rank, jobs, chunksize=1)
