"""Reading boxes of our parameters straight from a Hugging Face folder: no rank loads the whole model."""

import json
from pathlib import Path
from typing import Any

from lakemill.errors import UsageError
from lakemill_training.models.architecture import Architecture
from lakemill_training.models.huggingface.names import stored_tensors
from lakemill_training.parallel.boxes import Box

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    try:
        return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{folder / INDEX} is not an index of weights. Copy the model again.") from None


class PretrainedWeights:
    """A TensorSource over a Hugging Face folder.

    Checks every name and shape on opening. The "numpy" framework does that without torch, but cannot read bf16.
    """

    def __init__(self, folder: Path, model: Architecture, framework: str = "pt") -> None:
        from safetensors import SafetensorError, safe_open  # `gc` imports this module without the training extra

        found: dict[str, Any] = {}
        for name in weight_files(folder):
            try:
                file = safe_open(folder / name, framework)
            except FileNotFoundError:
                raise UsageError(
                    f"{folder} has no {name}. Only safetensors weights can be loaded: "
                    "save the model with save_pretrained from transformers."
                ) from None
            except (SafetensorError, OSError) as error:
                raise UsageError(f"Cannot read {folder / name}: {error}. Copy the model again.") from None
            found |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118

        self._places: dict[str, tuple[Any, int, bool]] = {}
        for theirs, stored in stored_tensors(model).items():
            tensor = found.get(theirs) or found.get(theirs.partition(".")[2])  # saved without the output layer's class
            if tensor is None or tuple(tensor.get_shape()) != stored.shape:
                problem = "is missing" if tensor is None else f"is {tensor.get_shape()}, not {list(stored.shape)}"
                raise UsageError(f"The weights in {folder} do not fit its config.json: {theirs} {problem}. Restore it.")
            first_row = 0
            for ours, shape in stored.parts.items():
                self._places[ours] = (tensor, first_row, stored.transposed)
                first_row += shape[0]

    def read(self, name: str, box: Box) -> Any:
        tensor, first_row, transposed = self._places[name]
        slices = Box((first_row + box.start[0], *box.start[1:]), box.shape).slices
        return tensor[slices[::-1]].T if transposed else tensor[slices]
