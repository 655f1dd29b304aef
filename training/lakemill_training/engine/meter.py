"""Speed and memory, measured over all ranks."""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from lakemill_training.parallel.collectives import all_gather, all_reduce_
from lakemill_training.parallel.mesh import Mesh


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _best_rate(size: int, repeats: int, dtype: torch.dtype, device: torch.device, clock: Callable[[], float]) -> float:
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    product, seconds = torch.empty_like(matrix), []
    for _ in range(10):
        start = clock()
        for _ in range(repeats):
            torch.mm(matrix, matrix, out=product)
        seconds.append(clock() - start)
    return 2 * size**3 * repeats / max(min(seconds), 1e-6)


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s that this rank reaches on large matrix products. A data sheet's figure is not reachable."""
    if device.type == "cuda":
        return _best_rate(4096, 10, dtype, device, partial(_clock, device))
    # One thread by its own CPU time, since the wall clock would also count whatever else the machine is doing.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return threads * _best_rate(512, 1, dtype, device, time.thread_time)
    finally:
        torch.set_num_threads(threads)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Meter:
    """Measures each step's tokens a second, utilization and peak memory."""

    def __init__(self, mesh: Mesh, dtype: torch.dtype, tokens: int, flops_per_token: int) -> None:
        self._mesh, self._tokens, self._flops_per_token = mesh, tokens, flops_per_token
        peak = torch.tensor(matmul_peak(mesh.device, dtype), device=mesh.device)
        self._peak = all_reduce_(peak, mesh.world).item()
        self.start()

    def start(self) -> None:
        self._started = _clock(self._mesh.device)

    def finish(self, stop: bool, tokens: int | None = None) -> tuple[dict[str, float], bool]:
        """The figures of the step just taken, and whether any rank was told to stop: one collective serves both.

        `tokens` are those that were no padding, if there was any.
        """
        device = self._mesh.device
        mine = torch.tensor([[peak_bytes(device) / 2**30, stop]], device=device)
        memory, stopping = all_gather(mine, self._mesh.world).amax(0).tolist()
        rate = (tokens or self._tokens) / (_clock(device) - self._started)
        self._peak = max(self._peak, rate * self._flops_per_token)  # a faster step shows that it was measured too low
        figures = {"tokens_per_second": rate, "utilization": rate * self._flops_per_token / self._peak}
        return figures | {"peak_memory_gib": memory}, bool(stopping)
