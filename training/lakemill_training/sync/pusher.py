"""The training loop's side of weight sync. A step waits for the gather; encoding and sending happen on a thread."""

import os
from collections.abc import Callable
from functools import partial

from lakemill.config.serving import TOKEN_VARIABLE
from lakemill.storage import Location
from lakemill.weight_sync import codec
from lakemill.weight_sync.sender import Sender
from lakemill_training.models.architecture import Architecture
from lakemill_training.models.huggingface.config import to_config
from lakemill_training.models.huggingface.export import assemble
from lakemill_training.models.huggingface.names import stored_tensors
from lakemill_training.optim.sharded import ShardedOptimizer
from lakemill_training.parallel.mesh import Group
from lakemill_training.sync.gathering import Gathered, Gatherer
from lakemill_training.sync.plan import SyncPlan

_LAST_PUSH_SECONDS = 60


class Pusher:
    def __init__(
        self,
        plan: SyncPlan,
        model: Architecture,
        locate: Callable[[str], Location],
        world: Group,
        note: Callable[[str], None],
    ) -> None:
        self._plan, self._model, self._locate, self._note = plan, model, locate, note
        self._gatherer = Gatherer(world)
        self._sender = Sender(plan.url, os.environ.get(TOKEN_VARIABLE, ""), note)

    def after_step(self, step: int, optimizer: ShardedOptimizer, *, last: bool) -> None:
        """Push the weights if this step is due. Every rank calls this."""
        due = last or step % self._plan.every == 0
        if due and (weights := self._gatherer.gather(optimizer.weights())):
            self._sender.offer(step, partial(self._encode, step, weights))

    def finish(self) -> None:
        if not self._sender.flush(_LAST_PUSH_SECONDS):
            self._note(f"{self._plan.url} did not take the last weights in {_LAST_PUSH_SECONDS} s. Going on.")

    def _encode(self, step: int, weights: Gathered) -> bytes:
        model, tokenizer = self._model, self._locate(self._plan.tokenizer).read_json()
        tensors = ((name, assemble(weights, stored)) for name, stored in stored_tensors(model).items())
        settings = self._locate(f"{self._plan.tokenizer.rpartition('/')[0]}/tokenizer_config.json").read_json()
        config = to_config(model) | ({"eos_token_id": self._plan.stop_ids} if self._plan.stop_ids else {})
        metadata = codec.PayloadMetadata(step=step, config=config, tokenizer=tokenizer, tokenizer_config=settings)
        return codec.encode(tensors, metadata, self._plan.precision)
