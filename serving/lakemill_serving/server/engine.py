"""Continuous batching: one thread steps every running completion, and admits a new one as soon as a slot is free."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence

import torch

from lakemill_serving.server import packed
from lakemill_serving.server.generation import Generation
from lakemill_serving.server.metrics import Metrics
from lakemill_serving.server.served import ServedModel

log = logging.getLogger(__name__)

# A long prompt is read over several steps, so that it holds up neither the other completions nor its own cancellation.
PROMPT_TOKENS_PER_STEP = 256


class Engine:
    """Runs up to `max_batch` generations together, and queues up to `max_queue` more."""

    def __init__(self, max_batch: int, max_queue: int, metrics: Metrics) -> None:
        self.capacity = max_batch + max_queue
        self._max_batch, self._metrics = max_batch, metrics
        self._changed = threading.Condition()
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        metrics.running.set_function(lambda: len(self._running))
        metrics.waiting.set_function(lambda: len(self._waiting))

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, generations: Sequence[Generation]) -> bool:
        """Queue all of these generations, or none if there is no room. Returns whether they were queued."""
        with self._changed:
            taken = sum(_is_live(each) for each in (*self._running, *self._waiting))
            if taken + len(generations) > self.capacity:
                return False
            self._waiting.extend(generations)
            self._changed.notify()
        return True

    @torch.inference_mode()
    def _run(self) -> None:
        while self._admit():
            self._step_each_model()

    def _admit(self) -> bool:
        """Wait until there is work. False when it is time to stop."""
        with self._changed:
            self._drop_finished()
            self._changed.wait_for(lambda: self._running or self._waiting or self._stopping)
            while self._waiting and len(self._running) < self._max_batch:
                self._running.append(self._waiting.popleft())
            return not self._stopping

    def _drop_finished(self) -> None:
        for generation in self._running:
            if not _is_live(generation):
                generation.release()
        self._running = list(filter(_is_live, self._running))
        self._waiting = deque(filter(_is_live, self._waiting))

    def _step_each_model(self) -> None:
        batches: dict[ServedModel, list[Generation]] = defaultdict(list)
        for generation in self._running:
            batches[generation.served].append(generation)
        for served, batch in batches.items():
            chunks = _next_chunks(batch)
            self._metrics.batch_size.observe(len(chunks))
            try:
                results = packed.forward(served.model, list(chunks.values()))
            except Exception as error:  # out of memory, most likely
                _fail(list(chunks), error)
                continue
            for generation, logits in zip(chunks, results, strict=True):
                self._advance(generation, logits)

    def _advance(self, generation: Generation, logits: torch.Tensor) -> None:
        before = generation.generated
        try:
            generation.take(logits)
        except Exception as error:
            _fail([generation], error)
        self._metrics.completion_tokens.inc(generation.generated - before)
        if generation.generated and not before:
            self._metrics.first_token_seconds.observe(time.monotonic() - generation.arrived)


def _next_chunks(batch: list[Generation]) -> dict[Generation, packed.TokenChunk]:
    chunks, budget = {}, PROMPT_TOKENS_PER_STEP
    for generation in batch:
        if generation.generated:
            chunks[generation] = generation.next_chunk(1)
        elif budget:
            chunks[generation] = generation.next_chunk(budget)
            budget -= len(chunks[generation].ids)
    return chunks


def _is_live(generation: Generation) -> bool:
    return not (generation.finished or generation.cancelled)


def _fail(generations: list[Generation], error: Exception) -> None:
    log.warning("%s failed to generate: %s: %s", generations[0].served.label, type(error).__name__, error)
    for generation in generations:
        generation.send("error")
