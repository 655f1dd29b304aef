"""Cross-entropy over a split vocabulary. Ranks exchange two numbers a token, and never the logits."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lakemill_training.parallel.collectives import all_gather
from lakemill_training.parallel.mesh import Group


class _VocabParallelCrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, first: int, group: Group) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        columns = (targets - first).unsqueeze(-1)
        mine = (columns >= 0) & (columns < logits.shape[-1])
        columns = columns * mine

        top = logits.amax(-1, keepdim=True)
        exps = (logits - top).exp_()
        local = torch.stack([top + exps.sum(-1, keepdim=True).log(), logits.gather(-1, columns) * mine])
        log_sums, chosen = all_gather(local.unsqueeze(0), group).unbind(1)  # each [ranks, ..., 1]
        log_sum = log_sums.logsumexp(0)

        counted = (targets >= 0).unsqueeze(-1)
        ctx.save_for_backward(exps, (top - log_sum).exp() * counted, columns, mine)
        return ((log_sum - chosen.sum(0)) * counted).squeeze(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        exps, to_softmax, columns, mine = ctx.saved_tensors
        grad = grad.unsqueeze(-1)
        # In place, since this is the largest tensor of the step and nothing else needs it.
        return exps.mul_(to_softmax * grad).scatter_add_(-1, columns, -grad * mine), None, None, None


def cross_entropy(logits: Tensor, targets: Tensor, first: int, group: Group) -> Tensor:
    """Each token's loss, in at least fp32. `logits` cover the ids from `first`; a negative target counts as zero."""
    return _VocabParallelCrossEntropy.apply(logits, targets, first, group)
