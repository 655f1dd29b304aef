"""Where each of our parameters lies in a Hugging Face checkpoint."""

import re
from dataclasses import dataclass

from lakemill_training.models.architecture import Architecture, Shape
from lakemill_training.models.families import FAMILIES


@dataclass(frozen=True)
class HuggingFaceTensor:
    """A tensor of a Hugging Face checkpoint: some of our parameters stacked by rows, and then perhaps transposed."""

    parts: dict[str, Shape]
    transposed: bool

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        return shape[::-1] if self.transposed else shape


def stored_tensors(model: Architecture) -> dict[str, HuggingFaceTensor]:
    family = FAMILIES[model.family]
    modules = family.modules
    tensors: dict[str, HuggingFaceTensor] = {}
    for name, shape in model.shapes().items():
        module, _, kind = name.rpartition(".")
        block = re.fullmatch(r"blocks\.(\d+)\.(.+)", module)
        theirs = f"{modules['blocks']}.{block[1]}.{modules[block[2]]}" if block else modules[module]
        transposed = family.transposed and bool(block) and len(shape) == 2
        tensors.setdefault(f"{theirs}.{kind}", HuggingFaceTensor({}, transposed)).parts[name] = shape
    return tensors
