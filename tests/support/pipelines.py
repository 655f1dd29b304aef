"""Small real pipelines for the end-to-end tests."""

import json
from functools import cache
from pathlib import Path

import yaml
from mlflow import MlflowClient

SMALL = {
    "name": "small",
    "sources": [{"name": "docs", "path": "lake", "id_field": "id"}],
    "curate": {"filters": "none", "dedup": "exact", "validation_fraction": 0.15},
    "tokenizer": {"vocab_size": 512},
    "model": {"layers": 1, "hidden": 64, "heads": 2},
    "train": {"steps": 20, "seq_len": 32, "global_batch": 16, "micro_batch": 16, "lr": 0.01, "checkpoint_every": 10},
    "evaluate": {"prompts": ["The"]},
}


@cache
def paragraphs():
    """Real English that every machine has: the language reference in `pydoc_data`."""
    from pydoc_data.topics import topics

    parts = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    return sorted((part for part in parts if len(part) > 200), key=lambda part: part[::-1])


def write_documents(file, texts):
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = (json.dumps({"id": f"{file.stem}-{number}", "text": text}) + "\n" for number, text in enumerate(texts))
    file.write_text("".join(rows))


def write_pipeline(folder, documents=300, **sections):
    """A lake and a config, whose sections are merged into SMALL's. Returns the config's path."""
    write_documents(Path(folder) / "lake" / "first.jsonl", paragraphs()[:documents])
    merged = {key: SMALL.get(key, {}) | value if isinstance(value, dict) else value for key, value in sections.items()}
    config = Path(folder) / "lakemill.yaml"
    config.write_text(yaml.safe_dump(SMALL | merged))
    return config


def mlflow_client(config):
    uri = f"sqlite:///{Path(config).parent}/.lakemill/mlflow/mlflow.db"
    return MlflowClient(uri, uri)


def statuses(result):
    return {name: stage["status"] for name, stage in result["stages"].items()}


def stage_record(config, stage, since=0):
    """A stage's newest stored record, from a run that wrote it after `since`."""
    files = Path(config).parent.glob(f".lakemill/pipelines/*/runs/*/stages/{stage}.json")
    newest = max(files, key=lambda file: file.stat().st_mtime, default=None)
    return json.loads(newest.read_text()) if newest and newest.stat().st_mtime > since else None
