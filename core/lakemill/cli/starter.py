"""The config that `lakemill init` writes."""

import json
import os
import re
from pathlib import Path

from lakemill.errors import UsageError

_TEMPLATE = """\
# A lakemill pipeline. Only name and sources are required; docs/configuration.md lists every key.
name: {name}  # names the DAGs, the MLflow experiment and the registered model
home: .lakemill  # tables, shards, checkpoints and the registry: a folder, or s3://bucket/prefix

sources:
  - name: docs
    path: {lake}  # a folder, a glob or s3://...; relative to this file
    text_field: text  # the column that holds the text; a text file is one document

curate: {{validation_fraction: 0.02}}  # the share of documents held out for scoring
tokenizer: {{vocab_size: 4096}}  # or {{from: openai-community/gpt2}}
model: {{family: llama, layers: 4, hidden: 128, heads: 4}}  # small enough for a laptop
train: {{steps: 200, seq_len: 128, global_batch: 16, micro_batch: 4, lr: 3.0e-3}}
parallel: {{tensor: 1}}  # ranks that share each layer
keep: {{versions: 3, auto_gc: true}}  # runs free the checkpoints and shards of older versions, which still load

# Under Airflow (`lakemill up`), retrain on Mondays at 03:00 UTC:
# retrain: {{schedule: "0 3 * * 1", mode: continue}}
"""


def write_starter_config(folder: Path, lake: str | None) -> Path:
    file = folder / "lakemill.yaml"
    if file.exists():
        raise UsageError(f"{file} already exists. Edit it, or choose another folder.")
    make_folder(folder if lake else folder / "lake")
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", folder.resolve().name).strip("-_")[:64] or "pipeline"
    path = _seen_from(folder, lake) if lake else "lake/"
    quoted = json.dumps(path, ensure_ascii=False).replace("${", "$${")
    file.write_text(_TEMPLATE.format(name=json.dumps(name), lake=quoted), encoding="utf-8")
    return file


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UsageError(f"Cannot make the folder {folder}: {error.strerror}. Choose another.") from None


def _seen_from(folder: Path, lake: str) -> str:
    """Rewrite a path that was typed relative to the working directory, so that it holds from `folder`."""
    if "://" in lake:
        return lake
    path, base = Path(os.path.abspath(os.path.expanduser(lake))), Path(os.path.abspath(folder))
    return str(path.relative_to(base) if path.is_relative_to(base) else path)
