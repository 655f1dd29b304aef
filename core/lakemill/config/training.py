"""The model, how it is trained, and how the work is split among ranks."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lakemill.config.section import Count, HubIdOrPath, Positive, Section, Share, Whole

_BelowOne = Annotated[Share, Field(lt=1)]

# These change how the result is computed, stored or watched, and not the result.
_MECHANICS = {
    "micro_batch",
    "device",
    "recompute",
    "reader",
    "checkpoint_every",
    "keep_checkpoints",
    "validate_every",
    "validation_batches",
    "compile",
    "cuda_graphs",
    "launcher",
}


class Model(Section):
    family: Literal["llama", "gpt2"] = "llama"
    layers: Count = 4
    hidden: Count = 128
    heads: Count = 4
    kv_heads: Count | None = None
    ffn_hidden: Count | None = None
    rope_base: Positive | None = None
    tie_embeddings: bool = True
    from_: HubIdOrPath | None = Field(None, alias="from")

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        for name, field in type(self).model_fields.items():
            if self.from_ and name != "from_" and getattr(self, name) != field.default:
                raise ValueError(
                    f"takes its shape from {self.from_}, so model.{name} has no effect. Remove one of them"
                )
        return self


class Train(Section):
    steps: Count = 200
    seq_len: Count = 128
    global_batch: Count = 16
    micro_batch: Count = 4
    lr: Positive = 3e-3
    warmup_steps: Whole | None = None
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    min_lr_ratio: Share = 0.1
    betas: tuple[_BelowOne, _BelowOne] = (0.9, 0.95)
    weight_decay: Share = 0.1
    grad_clip: Positive | None = 1.0
    seed: Whole = 0
    dropout: _BelowOne = 0.0
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    recompute: bool = False
    reader: Literal["mmap", "cached"] = "mmap"
    checkpoint_every: Count = 50
    keep_checkpoints: Count = 2
    validate_every: Count = 50
    validation_batches: Count = 4
    compile: Literal["auto", True, False] = "auto"
    cuda_graphs: bool = False
    launcher: Literal["local", "kubernetes", "batch"] = "local"

    def recipe(self) -> dict[str, Any]:
        """The settings that change the trained model, without those that change only how it is computed."""
        return self.plain(exclude=_MECHANICS)


class Parallel(Section):
    tensor: Count = 1
    pipeline: Count = 1
    data: Count = 1
    context: Count = 1
    sequence: bool = False
    zero: Annotated[Whole, Field(le=3)] = 0
    schedule: Literal["1f1b", "gpipe"] = "1f1b"

    @property
    def ranks(self) -> int:
        return self.tensor * self.context * self.data * self.pipeline
