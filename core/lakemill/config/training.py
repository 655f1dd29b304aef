"""The model, how it is trained, and how the work is split among ranks."""

from typing import Any, Literal

from pydantic import Field

from lakemill.config.section import Count, HubIdOrPath, Positive, Section, Whole


class Model(Section):
    family: Literal["llama", "gpt2"] = "llama"
    layers: Count = 4
    hidden: Count = 128
    heads: Count = 4
    from_: HubIdOrPath | None = Field(None, alias="from")


class Train(Section):
    steps: Count = 200
    seq_len: Count = 128
    global_batch: Count = 16
    micro_batch: Count = 4
    lr: Positive = 3e-3
    seed: Whole = 0
    checkpoint_every: Count = 50

    def recipe(self) -> dict[str, Any]:
        """The settings that change the trained model, without those that change only how it is computed."""
        return self.plain(exclude={"micro_batch", "checkpoint_every"})


class Parallel(Section):
    tensor: Count = 1
