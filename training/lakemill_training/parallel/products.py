"""Matrix products by the faster of torch's two CPU libraries.

MKL, which torch calls for fp32, leaves AVX-512 unused on AMD's processors, and oneDNN is then up to 1.4 times as fast.
The choice goes by the processor and never by a timing, so that a run repeats bit for bit.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

_CPU_INFO = Path("/proc/cpuinfo")
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
)
_FEWEST_MULTIPLICATIONS = 1 << 24  # a smaller product does not repay oneDNN's setup
_ROWS = 4096  # of a sum's term that exist at once


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = torch.ops.mkldnn._linear_pointwise(x.reshape(-1, x.shape[-1]), weight, bias, "none", [], "")
    return torch.ops.aten._unsafe_view(rows, (*x.shape[:-1], len(weight)))  # a view could not be summed in place


# An operator of our own, since the compiler takes torch's for one whose weights never change.
_LIBRARY = torch.library.Library("lakemill", "FRAGMENT")
_LIBRARY.define("product(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("product", _onednn, "CPU")
_LIBRARY.impl("product", lambda x, weight, _bias: x.new_empty(*x.shape[:-1], len(weight)), "Meta")


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        PREFERS_ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * len(weight) >= _FEWEST_MULTIPLICATIONS
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not _suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else torch.ops.lakemill.product(x, weight, bias)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, in place where it can be. A sum of several products is kept in at least fp32."""
    if total is None:
        return linear(left, right.T)
    if _suits_onednn(left, right.T):  # which cannot add in place
        for part, rows in zip(total.split(_ROWS), left.split(_ROWS), strict=True):
            part.add_(linear(rows, right.T))
        return total
    total = total.to(torch.promote_types(total.dtype, torch.float32))
    return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.biased = bias is not None
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        # The weight's gradient stays with MKL, which reads a transposed left side without copying it.
        return linear(grad, weight.T), rows.T @ x.reshape(len(rows), -1), rows.sum(0) if ctx.biased else None
