"""A registry of made-up models with real records, plans and shards, for lineage without training."""

import hashlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from lakemill.config import Config
from lakemill.indexed import IndexedDatasetWriter
from lakemill.indexed.plan import DataPlan, Part, Stream
from lakemill.registry.history import ChampionHistory
from lakemill.registry.model_records import ModelRecord, write_model_record
from lakemill.registry.registry import MODEL_ID_TAG, WEIGHTS, Registry
from lakemill.storage.artifacts import Curated, Evaluated, GeneratedText, Shard, Tokenized, Trained
from lakemill.storage.home import Home


def doc_id(name):
    return hashlib.md5(name.encode()).hexdigest()


def open_registry(folder, name, **sections):
    values = {"name": name, "home": str(folder), "sources": [{"name": "docs", "path": "lake"}]}
    return Registry(Home.open(Config.model_validate(values | sections)))


def blank_record(data, samples=(), **trained):
    counts = {"input": 0, "kept": 0, "dropped": {}, "snapshot_id": None, "raw_snapshot_id": None}
    figures = dict.fromkeys(("steps", "tokens", "tokens_per_second", "loss", "parameters"), 1)
    empty = {"resumed_from": None, "epochs": {}, "checkpoints": [], "export": "", "metrics": ""}
    texts = [GeneratedText(prompt="", text=text) for text in samples]
    return ModelRecord(
        model_id="",
        run_id="run",
        lakemill_version="0",
        recipe={},
        fixed_inputs={},
        parent_version=None,
        parent_model_id=None,
        curated=Curated(**counts, table="t", held_out_id="", held_out_files=[]),
        tokenized=data,
        trained=Trained(**figures | empty | trained),
        evaluated=Evaluated(bits_per_byte=1, by_source={}, loss=1, documents=1, bytes=1, samples=texts),
    )


def add_model(registry, documents, parent=None, *, champion=True):
    """Register a model that read each of the named documents, and return its record."""
    number = len(registry.versions()) + 1
    folder = Path(registry.home.stages.uri) / "made-up" / str(number)
    for export in (folder / "export", folder / WEIGHTS):
        export.mkdir(parents=True)
        for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
            (export / f"{name}.json").write_text("{}")
        save_file({"weight": np.zeros(1)}, export / "model.safetensors")
    prefix, tokens = str(folder / "shard"), 4 * len(documents)
    with IndexedDatasetWriter(prefix, np.uint16) as writer:
        for _ in documents:
            writer.add([1, 2, 3, 0])
    Path(f"{prefix}.ids").write_bytes(bytes.fromhex("".join(map(doc_id, documents))))
    np.save(folder / "selection.npy", np.arange(len(documents)))
    part = Part(prefix=prefix, content_id="", tokens=tokens, selection=str(folder / "selection.npy"))
    stream = Stream(name="docs", source="docs", weight=1, parts=[part])
    plan = DataPlan(seed=0, seq_len=4, global_batch=1, steps=len(documents), streams=[stream])
    (folder / "plan.json").write_text(plan.model_dump_json())
    shard = Shard(prefix=prefix, source="docs", split="train", documents=len(documents), tokens=tokens, content_id="")
    data = Tokenized(tokenizer=str(folder / "export/tokenizer.json"), eod_id=0, vocab_size=4, shards=[shard])
    files = {"export": str(folder / "export"), "data_plan": str(folder / "plan.json")}
    record = blank_record(data, [f"recites {name}" for name in documents], **files, steps=plan.steps).model_copy(
        update={
            "model_id": f"{registry.name}-{number}",
            "recipe": registry.home.config.recipe(),
            "parent_version": parent,
            "parent_model_id": f"{registry.name}-{parent}" if parent else None,
        }
    )
    write_model_record(registry.home, record)
    tags = {MODEL_ID_TAG: record.model_id} | ({"parent_version": str(parent)} if parent else {})
    registry.add(str(folder), None, tags, "")
    if champion:
        with ChampionHistory.locked(registry) as history:
            history.promote(number, "a test")
    return record


def record_path(registry, number):
    return Path(registry.home.pipeline.uri) / "models" / f"{registry.name}-{number}.json"
