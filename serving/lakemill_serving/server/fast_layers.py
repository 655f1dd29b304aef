"""Quicker forms of two of `transformers`' layers. They compute the same functions, up to rounding."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import NewGELUActivation

_FEW_ROWS = range(4, 33)


class _OutputLayer(nn.Module):
    """For a few rows, the CPU's BLAS is up to twice as fast with the vocabulary as the left operand."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight  # [vocabulary, hidden]

    def forward(self, x: Tensor) -> Tensor:
        if len(x) == 1 and x.shape[1] in _FEW_ROWS:
            return (self.weight @ x[0].T).T.contiguous()[None]
        return nn.functional.linear(x, self.weight)


def install(model: Any) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):  # eight operations, where torch has one
            model.set_submodule(name, nn.GELU("tanh"))
    head = model.get_output_embeddings()
    if model.device.type == "cpu" and type(head) is nn.Linear and head.bias is None:
        model.set_output_embeddings(_OutputLayer(head.weight))
