"""ZeRO stages 2 and 3, through torch's `fully_shard`, which splits each rank's parameters again by rows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from lakemill_training.parallel.mesh import Mesh


class FullySharded:
    """Shards a model's weights and gradients among its replicas, a block at a time.

    It takes a model on the meta device, in the master precision, and gives it only its shards' memory.
    """

    def __init__(
        self, model: nn.Module, blocks: Iterable[nn.Module], mesh: Mesh, compute: torch.dtype, *, stage: int
    ) -> None:
        self.owners = mesh.replicas
        with unset_fake_temporarily():  # under `lakemill plan`, whose tensors have no values, the ranks must be real
            replicas = DeviceMesh.from_group(mesh.replicas.handle, mesh.device.type)
        policy = MixedPrecisionPolicy(compute, next(model.parameters()).dtype, cast_forward_inputs=False)
        # At stage 2, a block's gathered weights stay until its backward pass.
        self._units: list[Any] = [
            fully_shard(unit, mesh=replicas, mp_policy=policy, reshard_after_forward=stage == 3 and unit is not model)
            for unit in (*blocks, model)
        ]
        model.to_empty(device=mesh.device)
        self._parameters: list[Any] = list(model.parameters())  # DTensors

    @torch.no_grad()
    def masters(self) -> list[Tensor]:
        return [parameter.to_local().detach() for parameter in self._parameters]

    def begin(self, micro_batches: int | None) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def gradients(self) -> list[Tensor]:
        gradients = [parameter.grad.to_local() for parameter in self._parameters]
        torch._foreach_mul_(gradients, self.owners.size)  # `fully_shard` averages
        return gradients

    def publish(self) -> None:
        for unit in self._units:
            unit.reshard()  # drops any gathered copy, which is now stale
