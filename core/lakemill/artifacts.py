"""What stages hand to each other. The packages never import one another, so the shapes are declared here."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A stored value. Unknown fields are ignored, so that adding one needs no new format version."""

    model_config = ConfigDict(frozen=True)


class Shard(Record):
    """`prefix`.bin and .idx in Megatron's format, and `prefix`.ids: each document's `doc_id` as 16 raw bytes."""

    prefix: str
    source: str
    split: Literal["train", "validation"]
    documents: int
    tokens: int
    content_id: str  # digest([file_digest(.bin), file_digest(.idx)])


class Curated(Record):
    """The result of `curate`."""

    input: int
    kept: int
    dropped: dict[str, int]
    table: str  # namespace.curated
    snapshot_id: int | None
    raw_snapshot_id: int | None
    kafka_offsets: dict[str, dict[str, int]] = {}  # source, then partition: the next offset after those in the data
    held_out_id: str  # changes exactly when the held-out documents do
    held_out_files: list[str]  # Parquet with doc_id (hex), source and text; held-out rows only


class FittedTokenizer(Record):
    """The result of `fit_tokenizer`."""

    tokenizer: str  # a tokenizer.json, alone in its folder with the other files that AutoTokenizer needs
    eod_id: int
    vocab_size: int  # the highest id, plus one


class Tokenized(FittedTokenizer):
    """The result of `tokenize`."""

    shards: list[Shard]


class Checkpoint(Record):
    step: int
    uri: str


class Trained(Record):
    """The result of `train`."""

    steps: int
    resumed_from: int | None
    tokens_per_second: float
    export: str  # a Hugging Face folder, tokenizer included
    metrics: str  # JSON Lines, one line a step: `step`, and numbers by name
    loss: float  # the last step's
    parameters: int
    tokens: int  # consumed, over all steps
    epochs: dict[str, float]
    checkpoints: list[Checkpoint]  # those that the keep rule left
    held_out_files: list[str] = []  # as in Curated, for `indexed` sources, which never pass through curation
    data_plan: str = ""  # a DataPlan, as JSON
    sample_losses: str | None = None  # a folder, as `lineage.losses` describes it
    spikes: dict[int, float] = {}  # step to the rise of its loss


class Sample(Record):
    prompt: str
    text: str


class Evaluated(Record):
    """The result of `evaluate`."""

    bits_per_byte: float
    by_source: dict[str, float]
    loss: float  # nats a token
    documents: int
    bytes: int
    samples: list[Sample]
    head_scores: dict[str, float] = {}


class Champion(Record):
    """The champion as `prepare` found it."""

    version: int
    recipe: dict[str, Any]  # Config.recipe() of the run that made it
    model_id: str  # the content id of its `train` result
    export: str
    data: Tokenized
    fixed_inputs: dict[str, Any] = {}  # what shaped it beside its config and documents, such as its tokenizer
    erasures: str = ""  # its `erased` tag: it has read documents that were erased since
