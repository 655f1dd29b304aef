"""The training loop's side of weight sync. A step waits for the gather; encoding and sending happen on a thread."""

import os
from functools import partial

from lakemill.config.serving import TOKEN_VARIABLE
from lakemill.weight_sync import codec
from lakemill.weight_sync.sender import Sender
from lakemill_training.huggingface.config import to_config
from lakemill_training.huggingface.export import assemble
from lakemill_training.huggingface.names import stored_tensors
from lakemill_training.job import Job, Sink
from lakemill_training.parallel.mesh import Group
from lakemill_training.parallel.optimizer import ShardedAdamW
from lakemill_training.sync.gathering import Gathered, Gatherer
from lakemill_training.sync.plan import SyncPlan

_LAST_PUSH_SECONDS = 60


class Pusher:
    def __init__(self, job: Job, plan: SyncPlan, world: Group, sink: Sink) -> None:
        self._job, self._plan, self._sink = job, plan, sink
        self._gatherer = Gatherer(world)
        self._sender = Sender(plan.url, os.environ.get(TOKEN_VARIABLE, ""), sink.note)

    def after_step(self, step: int, optimizer: ShardedAdamW) -> None:
        """Every rank calls this."""
        due = step % self._plan.every == 0 or step == self._job.train.steps
        if due and (weights := self._gatherer.gather(optimizer.weights())):
            self._sender.offer(step, partial(self._encode, step, weights))

    def finish(self) -> None:
        if not self._sender.flush(_LAST_PUSH_SECONDS):
            self._sink.note(f"{self._plan.url} did not take the last weights in {_LAST_PUSH_SECONDS} s. Going on.")

    def _encode(self, step: int, weights: Gathered) -> bytes:
        model, tokenizer = self._job.model, self._job.locate(self._plan.tokenizer).read_json()
        tensors = ((name, assemble(weights, stored)) for name, stored in stored_tensors(model).items())
        description = codec.Description(step=step, config=to_config(model), tokenizer=tokenizer)
        return codec.encode(tensors, description, self._plan.precision)
