"""One rank's model and optimizer, and the step that all ranks take together."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lakemill.config.training import Parallel, Train
from lakemill.errors import LakemillError
from lakemill_training.architecture import Architecture
from lakemill_training.model.transformer import Transformer
from lakemill_training.parallel.collectives import all_reduce_
from lakemill_training.parallel.mesh import Mesh
from lakemill_training.parallel.optimizer import DataParallel, ShardedAdamW
from lakemill_training.parallel.pipeline import OneStage, Pipeline
from lakemill_training.parallel.randomness import sample_keys
from lakemill_training.parallel.zero import Replicated


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float
    lr: float
    sample_losses: np.ndarray  # [global_batch], nats a token, in the order of the samples' numbers


def learning_rate(train: Train, step: int) -> float:
    """The rate of a step, which counts from 1."""
    warmup = min(train.steps // 10, 2000) if train.warmup_steps is None else train.warmup_steps
    if step <= warmup:
        return train.lr * step / warmup
    done = (step - warmup - 1) / max(train.steps - warmup - 1, 1)
    height = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[train.decay]
    return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * height)


class Trainer:
    """The weights are undefined until `optimizer.load`. It computes in `dtype`, and keeps masters in at least fp32."""

    def __init__(self, model: Architecture, train: Train, parallel: Parallel, mesh: Mesh, dtype: torch.dtype) -> None:
        self._train, self._mesh = train, mesh
        self._rows = train.global_batch // parallel.data
        master = torch.promote_types(dtype, torch.float32)
        sharded = parallel.zero >= 2 and mesh.replicas.size > 1
        with torch.device("meta"):
            self.model = Transformer(
                model,
                mesh,
                sequence=parallel.sequence,
                dropout=train.dropout,
                recompute=train.recompute,
                dtype=master if sharded else dtype,
            )
        placements = self.model.placements()
        replicas: DataParallel
        if sharded:
            from lakemill_training.parallel.fully_sharded import FullySharded  # slow to import

            replicas = FullySharded(self.model, mesh, dtype, stage=parallel.zero)
        else:
            # `to_empty` would do the same, after seconds of importing the compiler.
            blank = {each.name: torch.empty(each.box.shape, dtype=dtype, device=mesh.device) for each in placements}
            self.model.load_state_dict(blank, assign=True)
            replicas = Replicated(self.model, mesh.replicas, master, partition=parallel.zero == 1)
        self.optimizer = ShardedAdamW(placements, replicas, mesh, train)
        self._stages = (
            Pipeline(self.model, train, parallel, mesh, dtype) if parallel.pipeline > 1 else OneStage(self.model, train)
        )

    def samples(self, batch: int) -> range:
        """The numbers of the samples that this rank reads for a global batch, which counts from 1."""
        first = (batch - 1) * self._train.global_batch + self._mesh.data.rank * self._rows
        return range(first, first + self._rows)

    def backward(self, step: int, tokens: np.ndarray) -> tuple[Tensor, list[Tensor]]:
        """All samples' summed losses and this rank's gradients, for its `tokens`: [its samples, seq_len + 1]."""
        self.model.train()
        self.optimizer.replicas.begin(self._rows // self._train.micro_batch)
        losses = self._run(step, tokens)
        gradients = self.optimizer.total_gradients()
        return all_reduce_(losses, self._mesh.world), gradients

    def step(self, step: int, tokens: np.ndarray) -> StepResult:
        losses, gradients = self.backward(step, tokens)
        lr = learning_rate(self._train, step)
        norm = self.optimizer.step(gradients, lr).item()
        sample_losses = losses.cpu().numpy() / self._train.seq_len
        loss = float(sample_losses.mean())
        if not math.isfinite(loss + norm):
            raise LakemillError(
                f"Training diverged at step {step}: the loss is {loss:.4g} and the gradient norm is {norm:.4g}. "
                "Lower train.lr, or lengthen train.warmup_steps."
            )
        return StepResult(loss, norm, lr, sample_losses)

    @torch.no_grad()
    def evaluate(self, tokens: np.ndarray) -> Tensor:
        """The summed loss and the number of targets of a global batch, in which -1 is padding."""
        self.model.eval()
        mesh = self._mesh
        totals = torch.zeros(2, dtype=torch.float64, device=mesh.device)
        totals[0] = self._run(1, tokens).sum()
        if mesh.is_last_stage and mesh.tensor.rank == 0 and mesh.context.rank == 0:
            totals[1] = int(np.count_nonzero(tokens[:, 1:] >= 0))
        return all_reduce_(totals, mesh.world)

    def _run(self, step: int, tokens: np.ndarray) -> Tensor:
        """This rank's contribution to the summed loss of each sample of the global batch."""
        mesh = self._mesh
        ids = torch.from_numpy(tokens).to(mesh.device)
        inputs, targets = (x.chunk(mesh.context.size, 1)[mesh.context.rank] for x in (ids[:, :-1], ids[:, 1:]))
        keys = sample_keys(self._train.seed, self.samples(step)).to(mesh.device)
        mine = self._stages.run(inputs.clamp(min=0).contiguous(), targets, keys)
        losses = torch.zeros(mesh.data.size, self._rows, dtype=torch.float64, device=mesh.device)
        if mine is not None and mesh.tensor.rank == 0:
            losses[mesh.data.rank] = mine
        return losses.flatten()
