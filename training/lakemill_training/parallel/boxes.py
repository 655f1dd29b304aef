"""Rectangular parts of tensors. A rank holds one box of each parameter, and loads it by naming that box."""

from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Box:
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.shape, strict=True))

    def narrow(self, dim: int, start: int, stop: int) -> "Box":
        """The part from `start` to `stop` along one dimension, counted from this box's corner and cut to fit."""
        start, stop = min(start, self.shape[dim]), min(stop, self.shape[dim])
        return Box(
            (*self.start[:dim], self.start[dim] + start, *self.start[dim + 1 :]),
            (*self.shape[:dim], stop - start, *self.shape[dim + 1 :]),
        )

    def chunk(self, count: int, index: int) -> "Box":
        """One of `count` runs of rows, cut as `torch.chunk` cuts: the last ones may be short or empty."""
        rows = -(-self.shape[0] // count)
        return self.narrow(0, index * rows, (index + 1) * rows)

    def overlap(self, other: "Box") -> "Box | None":
        pairs = list(zip(self.slices, other.slices, strict=True))
        start = tuple(max(mine.start, theirs.start) for mine, theirs in pairs)
        shape = tuple(min(mine.stop, theirs.stop) - low for (mine, theirs), low in zip(pairs, start, strict=True))
        return Box(start, shape) if min(shape) > 0 else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Where this box lies in an array that holds `outer`."""
        return Box(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.shape).slices


class TensorSource(Protocol):
    """Anything that parameters can be read from: random initial weights, a Hugging Face folder or a checkpoint."""

    def read(self, name: str, box: Box) -> Any:
        """Read a box of the named tensor, as a numpy array or a torch tensor."""
