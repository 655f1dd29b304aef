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
    """`llama`: RMSNorm, RoPE, SwiGLU, no biases. `gpt2`: LayerNorm, learned positions, GELU, biases."""
    layers: Count = 4
    """The number of transformer blocks."""
    hidden: Count = 128
    """The width of the residual stream."""
    heads: Count = 4
    """The number of attention heads."""
    kv_heads: Count | None = None
    """The number of key-value heads, for grouped-query attention (Llama only). By default `heads`."""
    ffn_hidden: Count | None = None
    """The width of the feed-forward layers. By default 4 × `hidden` for GPT-2, and for Llama 8/3 × `hidden`, rounded up
    to a multiple of 32 and of `heads`."""
    rope_base: Positive | None = None
    """The base of RoPE (Llama only). By default 10000."""
    tie_embeddings: bool = True
    """The output layer shares the embedding's weights."""
    from_: HubIdOrPath | None = Field(None, alias="from")
    """A Hugging Face id, folder or `s3://` URI to [start from](training.md#starting-from-a-pretrained-model), in place
    of the other keys."""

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
    """The number of optimizer steps."""
    seq_len: Count = 128
    """The tokens in a sequence, and the context length of a new model."""
    global_batch: Count = 16
    """The sequences in a step, over all ranks."""
    micro_batch: Count = 4
    """The sequences that a rank computes at once. Gradients accumulate over the rest."""
    lr: Positive = 3e-3
    """AdamW's peak learning rate."""
    warmup_steps: Whole | None = None
    """The length of the linear warm-up. By default a tenth of `steps`, and 2,000 at most."""
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    min_lr_ratio: Share = 0.1
    """The last step's learning rate, as a share of `lr`."""
    betas: tuple[_BelowOne, _BelowOne] = (0.9, 0.95)
    """AdamW's betas. Its epsilon is 1e-8."""
    weight_decay: Share = 0.1
    """AdamW's weight decay, for matrices and embeddings, and not for norms or biases."""
    grad_clip: Positive | None = 1.0
    """The largest norm of the whole gradient. `null` turns clipping off."""
    seed: Whole = 0
    """Seeds the initial weights, the sample order and dropout."""
    dropout: _BelowOne = 0.0
    """The dropout rate on the embedding and on each residual branch. Attention weights are not dropped."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`bf16` keeps master weights, gradient sums and the loss in fp32. `auto` is bf16 on GPUs that have it, and
    otherwise fp32."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu` uses gloo, and `cuda` NCCL. `auto` takes GPUs if there is one for each rank."""
    recompute: bool = False
    """Keep only each block's input, and compute the block again in the backward pass."""
    reader: Literal["mmap", "cached"] = "mmap"
    """How shards are read. `cached` is for [slow file systems](indexed-datasets.md#slow-file-systems)."""
    checkpoint_every: Count = 50
    """The steps between checkpoints. The last step always has one."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints are kept. With 1, a damaged checkpoint has no fallback."""
    validate_every: Count = 50
    """The steps between measurements of `val_loss`. The last step always has one."""
    validation_batches: Count = 4
    """The most global batches of held-out text that `val_loss` covers."""
    compile: Literal["auto", True, False] = "auto"
    """Whether to use `torch.compile`. `auto` [compiles](training.md#compiling) a run that is long enough."""
    cuda_graphs: bool = False
    """Replay each micro-batch as a [CUDA graph](training.md#cuda-graphs)."""
    launcher: Literal["local", "kubernetes", "batch"] = "local"
    """[Where the ranks run](kubernetes.md#launchers)."""

    def recipe(self) -> dict[str, Any]:
        """The settings that change the trained model, without those that change only how it is computed."""
        return self.hashed(exclude=_MECHANICS)


class Parallel(Section):
    tensor: Count = 1
    """The ranks that split heads, FFN channels, the vocabulary and GPT-2's position table. It must divide `heads`,
    `kv_heads` and `ffn_hidden`."""
    pipeline: Count = 1
    """The ranks that split the layers, evenly or not. At most `model.layers`."""
    data: Count = 1
    """The ranks that split the batch. `data × micro_batch` must divide `global_batch`."""
    context: Count = 1
    """The ranks that split the sequence; attention swaps it for heads by all-to-all (Ulysses). It must divide `seq_len`
    and `heads / tensor`."""
    sequence: bool = False
    """The tensor ranks also split norms, dropout and the residual stream along the sequence. `tensor × context` must
    then divide `seq_len`."""
    zero: Annotated[Whole, Field(le=3)] = 0
    """The ZeRO stage, among the `data × context` ranks: 1 splits master weights and moments, 2 also gradients, and 3
    also weights."""
    schedule: Literal["1f1b", "gpipe"] = "1f1b"
    """The pipeline's schedule. With fewer micro-batches than stages, both run as GPipe."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.context * self.data * self.pipeline
