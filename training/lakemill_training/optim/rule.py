"""What lies between the sharded state and an update rule. A rule changes tensors, and the state stores them."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor

from lakemill_training.parallel.placement import Placement


@dataclass(frozen=True)
class Slot:
    """The rows that a rank owns of one parameter, at one step. There may be none."""

    placement: Placement
    weight: Tensor
    gradient: Tensor
    moments: list[Tensor]  # in the order of the rule's `moments`


class UpdateRule(Protocol):
    moments: ClassVar[tuple[str, ...]]  # what it keeps for each weight, by the names that checkpoints give them

    def update(self, slots: list[Slot], lr: float, count: int) -> None:
        """Make update number `count`, from 1, in place. Every rank calls this, with the same parameters each time."""
