"""AdamW over the part of each parameter that this rank owns, with clipping by the whole model's gradient norm."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lakemill.config.training import Train
from lakemill_training.optim.data_parallel import DataParallel
from lakemill_training.parallel.boxes import Box, TensorSource
from lakemill_training.parallel.collectives import all_reduce_
from lakemill_training.parallel.mesh import Group, Mesh
from lakemill_training.parallel.placement import Placement

MOMENTS = ("exp_avg", "exp_avg_sq")


class ShardedAdamW:
    def __init__(self, placements: list[Placement], replicas: DataParallel, mesh: Mesh, train: Train) -> None:
        self.replicas, self._placements, self._mesh, self._train = replicas, placements, mesh, train
        owners = replicas.owners
        self._boxes = [placement.box.chunk(owners.size, owners.rank) for placement in placements]
        self._moments = [[torch.zeros_like(master) for master in replicas.masters()] for _ in MOMENTS]
        self._steps = [torch.zeros((), dtype=torch.float32, device=mesh.device) for _ in placements]
        self._held = [index for index, box in enumerate(self._boxes) if box.shape[0]]
        # Of all the copies of an element, exactly one counts in the norm and goes into a checkpoint.
        self._primary = [
            index
            for index in self._held
            if (placements[index].split or mesh.tensor.rank == 0)
            and (owners.size > 1 or mesh.replicas.rank == 0)
            and (not placements[index].tied or mesh.is_first_stage)
        ]

    def total_gradients(self) -> list[Tensor]:
        """Finish reducing a step's gradients, and return this rank's rows of the dense model's."""
        gradients = self.replicas.gradients()
        _sum_together([gradients[i] for i in self._held if self._placements[i].partial], self._mesh.tensor)
        _sum_together([gradients[i] for i in self._held if self._placements[i].tied], self._mesh.embedding)
        return gradients

    def squared_norm(self, gradients: list[Tensor]) -> Tensor:
        """This rank's term of the whole gradient's squared norm, as [1]."""
        squares = torch.zeros(1, dtype=torch.float64, device=self._mesh.device)
        if self._primary:
            squares += torch.stack(torch._foreach_norm([gradients[i] for i in self._primary])).double().square().sum()
        return squares

    def step(self, gradients: list[Tensor], norm: Tensor, lr: float) -> None:
        """Clip by the whole gradient's norm, and update."""
        if self._train.grad_clip:
            scale = (self._train.grad_clip / (norm + 1e-6)).clamp(max=1)
            torch._foreach_mul_(gradients, scale.to(gradients[0].dtype))

        columns = (self.replicas.masters(), gradients, *self._moments)
        for matrices in (True, False):  # norms and biases do not decay
            chosen = [i for i in self._held if (len(self._boxes[i].shape) > 1) == matrices]
            weights, grads, averages, squared = ([column[i] for i in chosen] for column in columns)
            adamw(
                weights,
                grads,
                averages,
                squared,
                max_exp_avg_sqs=[],
                state_steps=[self._steps[i] for i in chosen],
                fused=True,
                amsgrad=False,
                beta1=self._train.betas[0],
                beta2=self._train.betas[1],
                lr=lr,
                weight_decay=self._train.weight_decay if matrices else 0.0,
                eps=1e-8,
                maximize=False,
            )
        self.replicas.publish()

    def _tensors(self, indices: list[int], *, moments: bool) -> Iterator[tuple[str, Box, Tensor]]:
        kinds = {"": self.replicas.masters()}
        if moments:
            kinds |= {f"/{kind}": tensors for kind, tensors in zip(MOMENTS, self._moments, strict=True)}
        for suffix, tensors in kinds.items():
            for index in indices:
                yield self._placements[index].name + suffix, self._boxes[index], tensors[index]

    def state(self) -> Iterator[tuple[str, Box, Tensor]]:
        """This rank's part of the weights and moments. Together, the ranks give each element once."""
        return self._tensors(self._primary, moments=True)

    def weights(self) -> Iterator[tuple[str, Box, Tensor]]:
        """This rank's part of the weights alone. Together, the ranks give each element once."""
        return self._tensors(self._primary, moments=False)

    def tensors(self) -> list[Tensor]:
        """All master weights and moments that this rank holds, copies of other ranks' included."""
        return [tensor for _, _, tensor in self._tensors(self._held, moments=True)]

    def load(self, source: TensorSource, step: int = 0) -> None:
        """Take the weights from a source, and past step 0 the moments too."""
        for name, box, tensor in self._tensors(self._held, moments=step > 0):
            tensor.copy_(torch.as_tensor(source.read(name, box)))
        for counter in self._steps:
            counter.fill_(step)
        self.replicas.publish()


def _sum_together(tensors: list[Tensor], group: Group) -> None:
    if tensors and group.size > 1:
        totals = all_reduce_(torch.cat([tensor.flatten() for tensor in tensors]), group)
        for tensor, total in zip(tensors, totals.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))
