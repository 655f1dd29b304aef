"""CUDA graphs: one micro-batch's forward and backward passes are captured once, and then replayed with new tokens.

A replay runs the same kernels on the same addresses, and no Python. So everything that changes between micro-batches
enters through static buffers: the ids, the targets and the dropout keys. Dropout draws from no generator, only from
those keys, so masks differ from step to step and a resumed run repeats them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lakemill.config.training import Train
from lakemill_training.models.transformer import Transformer
from lakemill_training.parallel.pipeline import OneStage

WARM_UPS = 3

GraphReplay = Callable[[], None]


class CudaRecorder:
    """Captures CUDA graphs. They share one memory pool, so they must be replayed in the order of their capture."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Run a block on the stream of the capture, since libraries set up their workspaces for each stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    @contextmanager
    def capturing(self) -> Iterator[GraphReplay]:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            yield graph.replay


class GraphedStage(OneStage):
    """Captures the first training micro-batch as CUDA graphs, and replays them for the rest. Validation is eager."""

    def __init__(self, model: Transformer, train: Train) -> None:
        super().__init__(model, train)
        self._recorder = CudaRecorder()
        self._replays: list[GraphReplay] = []

    def learn(self, *batch: Tensor) -> Tensor:
        if not self._replays:
            self._capture(batch)
        for buffer, values in zip(self._batch, batch, strict=True):
            buffer.copy_(values)
        for replay in self._replays:
            replay()
        return self._losses.clone()  # the next replay overwrites them

    def _capture(self, batch: tuple[Tensor, ...]) -> None:
        self._batch = [each.clone(memory_format=torch.contiguous_format) for each in batch]
        # The loss's own gradient stays zero until the capture is over, so these passes add nothing to the step's.
        self._upstream = torch.zeros(1, dtype=torch.float64, device=batch[0].device)
        with self._recorder.warming_up():
            for _ in range(WARM_UPS):
                self._model(*self._batch)[0].backward(self._upstream)
        with self._recorder.capturing() as forward:
            total, self._losses = self._model(*self._batch)
        with self._recorder.capturing() as backward:
            total.backward(self._upstream)
        self._upstream.fill_(self._scale)
        self._replays = [forward, backward]
