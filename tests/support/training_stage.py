"""The `train` stage on shards made here, without the stages before it. Run as a script, it trains in a folder."""

import hashlib
import json
import logging
import sys
import uuid
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lakemill.config import Config
from lakemill.errors import LakemillError
from lakemill.indexed import IndexedDatasetWriter
from lakemill.pipeline.stage import StageContext
from lakemill.storage.artifacts import Curated, Shard, Tokenized, Trained
from lakemill.storage.hashing import digest, file_digest
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome
from lakemill_training.stages.train import TrainModel

EOD, VOCAB = 256, 257
stage = TrainModel()


def byte_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder / "tokenizer.json"


def documents(count, seed=0, longest=40):
    """Runs of consecutive ids, which a model learns in a few steps."""
    random = np.random.default_rng(seed)
    return [[*(random.integers(64) + np.arange(random.integers(3, longest))).tolist(), EOD] for _ in range(count)]


def write_shard(prefix, contents, source="docs", split="train"):
    with IndexedDatasetWriter(prefix, np.uint16) as writer:
        for document in contents:
            writer.add(document)
    Path(f"{prefix}.ids").write_bytes(b"".join(hashlib.md5(repr(each).encode()).digest() for each in contents))
    return Shard(
        prefix=str(prefix),
        source=source,
        split=split,
        documents=len(contents),
        tokens=sum(map(len, contents)),
        content_id=digest([file_digest(f"{prefix}.bin"), file_digest(f"{prefix}.idx")]),
    )


def configure(folder, **sections):
    base = {
        "name": "tiny",
        "home": "home",
        "sources": [{"name": "docs", "path": "lake"}],
        "model": {"layers": 2, "hidden": 32, "heads": 4},
        "train": {"steps": 6, "seq_len": 16, "global_batch": 8, "micro_batch": 2, "lr": 0.02, "checkpoint_every": 2},
    }
    values = base | sections | {"train": base["train"] | {"device": "cpu"} | sections.get("train", {})}
    return Config.model_validate(values, context={"folder": folder})


def context(folder, shards=None, *, parent=None, fitted=None, work="work", **sections):
    """A new attempt. Contexts with the same folder and `work` share their checkpoints."""
    home = Home.open(configure(folder, **sections))
    if shards is None:
        held_out = write_shard(folder / "validation", documents(8, seed=1), split="validation")
        shards = [write_shard(folder / "train", documents(60)), held_out]
    fitted = fitted or {
        "tokenizer": str(byte_tokenizer(folder / "tokenizer")),
        "eod_id": EOD,
        "vocab_size": VOCAB,
    }
    curated = Curated(
        input=0, kept=0, dropped={}, table="t", snapshot_id=1, raw_snapshot_id=1, held_out_id="", held_out_files=[]
    )
    upstream = {
        "curate": Outcome.of(curated),
        "fit_tokenizer": Outcome(outputs=fitted, content_id="tokenizer"),
        "tokenize": Outcome.of(Tokenized(**fitted, shards=shards)),
    }
    place = home.stages / work
    return StageContext(home, "run", place / uuid.uuid4().hex, place, stage.pin(home), work, upstream, parent=parent)


def read_metrics(trained):
    return [json.loads(line) for line in Path(trained.metrics).read_text().splitlines()]


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lakemill_training").setLevel(logging.INFO)
    try:
        print(stage.run(context(Path(sys.argv[1]), **json.loads(sys.argv[2]))).read(Trained).model_dump_json())
    except LakemillError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
