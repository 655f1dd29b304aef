"""The column-parallel matrix product, for several weights at once so that they share one collective each way."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lakemill_training.parallel.collectives import all_gather, copy_to, start_all_gather, start_reduce_scatter
from lakemill_training.parallel.mesh import Group


class _GatherAndProject(Function):
    """All-gather the sequence, then multiply.

    Only this rank's shard is saved, and the backward pass gathers it again. Each of its two collectives runs behind a
    matrix product that does not need it.
    """

    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: Group, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.save_for_backward(shard, *weights)
        ctx.group, ctx.biased = group, [bias is not None for bias in biases]
        x = all_gather(shard, group)
        return tuple(F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        shard, *weights = (saved.to(grads[0].dtype) for saved in ctx.saved_tensors)  # they differ under autocast
        flat = [grad.flatten(0, -2) for grad in grads]  # [tokens, outputs]

        x, gathering = start_all_gather(shard, ctx.group)
        partial = flat[0] @ weights[0]
        for grad, weight in zip(flat[1:], weights[1:], strict=True):
            partial.addmm_(grad, weight)
        gathering.wait()

        grad_shard, scattering = start_reduce_scatter(partial.view(x.shape), ctx.group)
        grad_parameters = []
        for grad, biased in zip(flat, ctx.biased, strict=True):
            grad_parameters += [grad.T @ x.flatten(0, -2), grad.sum(0) if biased else None]
        scattering.wait()
        return grad_shard, None, *grad_parameters


def project(
    x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]], group: Group, *, sequence: bool
) -> tuple[Tensor, ...]:
    """This rank's outputs for each (weight, bias). With `sequence`, `x` is its part of the sequence."""
    if sequence and group.size > 1:
        return _GatherAndProject.apply(x, group, *(parameter for layer in layers for parameter in layer))
    x = copy_to(x, group)
    return tuple(F.linear(x, weight, bias) for weight, bias in layers)
