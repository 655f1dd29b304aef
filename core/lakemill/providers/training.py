"""What core asks of the `training` package, beside its stage: checks, settings for `init`, and the report of `plan`."""

from abc import abstractmethod
from typing import Literal, Protocol

from lakemill.config import Config
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home

LayoutSettings = dict[str, int | bool]  # config keys as `--set` names them, with their values


class RankMemory(Record):
    """What one rank holds, in GiB."""

    parameters: float
    gradients: float
    optimizer: float
    activations: float
    peak: float


class PipelineStagePlan(Record):
    """The needs of each rank of one stage of pipeline parallelism."""

    stage: int
    layers: int
    memory_gib: RankMemory
    sent_gib_per_step: dict[str, float]  # by process group


class RankPlace(Record):
    """A rank's node, and its coordinate on each axis of the layout."""

    rank: int
    node: int
    gpu: int
    pipeline: int
    data: int
    context: int
    tensor: int


class FittingLayout(Record):
    settings: LayoutSettings
    peak_gib_per_rank: float
    traced: bool  # otherwise the peak is an estimate
    relative_time: float  # the fastest layout's is 1


class LongestSequence(Record):
    seq_len: int
    settings: LayoutSettings
    peak_gib_per_rank: float


class MemoryPlan(Record):
    """What `lakemill plan` finds. The last two fields are set only when it searched the layouts."""

    parameters: int
    peak_gib_per_rank: float
    fits: bool
    device: Literal["cpu", "cuda"]
    precision: Literal["fp32", "bf16"]
    memory_gib_per_rank: float
    usable_gib_per_rank: float
    memory_source: str
    stages: list[PipelineStagePlan]
    ranks: list[RankPlace]
    layouts: list[FittingLayout] | None = None  # fastest first
    longest_sequence: LongestSequence | None = None


class Adaptation(Record):
    """What suits a pretrained model."""

    lr: float
    context: int  # the longest sequence that it takes


class Training(Protocol):
    @abstractmethod
    def describe_devices(self) -> str:
        """Say which GPUs training would use here."""

    @abstractmethod
    def check_layout(self, home: Home) -> None:
        """Raise if the config's model cannot be trained on its parallel layout."""

    @abstractmethod
    def adaptation(self, place: str) -> Adaptation:
        """Read the shape of the model that `model.from` could name, or raise if it cannot be trained."""

    @abstractmethod
    def plan(self, config: Config, gpus: int | None, gpu_memory_gib: float | None) -> MemoryPlan:
        """Work out each rank's memory and traffic. Given either limit, also search for the layouts that fit."""
