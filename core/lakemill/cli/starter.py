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
  # - {{name: help, path: help.jsonl, kind: chat}}  # conversations, which teach a model to answer

curate:
  validation_fraction: 0.02  # the share of documents held out for scoring
  # boilerplate: true  # for web pages and e-mail: removes the menus and footers that many documents repeat
  # quality: {{good: good.jsonl, bad: bad.jsonl}}  # drops what is like the bad examples
{model}parallel: {{tensor: 1}}  # ranks that share each layer
keep: {{versions: 3, auto_gc: true}}  # runs free the checkpoints and shards of older versions, which still load

# Under Airflow (`lakemill up`), retrain on Mondays at 03:00 UTC. Continuing needs fewer tokens than starting afresh:
# retrain: {{schedule: "0 3 * * 1", mode: continue, replay: 0.25}}
"""


# The tuned recipe for a new model. It ends inside `train`. benchmarks/recipe.py measures it, and each of its parts.
RECIPE = """\
model: {family: qwen3, layers: 4, hidden: 128, heads: 4, tie_embeddings: false}  # small enough for a laptop
train:
  optimizer: muon  # docs/recipes.md explains this recipe
  lr: 1.2e-2  # lower it for a wider model
  embedding_lr_ratio: 25
  init: fan_in
  muon_momentum: 0.9
  betas: [0.7, 0.99]
  weight_decay: 0.01
  z_loss: 1.0e-4
  warmup_steps: 5
  decay: wsd  # a longer run goes on from before the decay
  min_lr_ratio: 0.02
  skip_grad_ratio: 10
  seq_len: 128
  global_batch: 16
"""

_FROM_SCRATCH = f"""\
tokenizer: {{vocab_size: 4096}}  # or {{from: openai-community/gpt2}}
{RECIPE}  micro_batch: 4
  steps: 200  # or `epochs: 1`, which fits a scheduled run to the week's data
"""

_ADAPTING = """\
model: {{from: {place}}}  # with its tokenizer; a version must beat it to be promoted
# A low rate: that of a new model would wreck pretrained weights.
train: {{steps: 100, seq_len: {seq_len}, global_batch: 8, micro_batch: 2, lr: {lr:.1e}, weight_decay: 0.01}}
evaluate:
  max_megabytes_per_source: 0.2  # enough to judge by, and quick without a GPU
  # reference: [general/]  # text that is never trained on, to limit what the model forgets
  # tasks: [{{name: ours, path: questions.jsonl}}]  # your own questions, or lm-eval's tasks by name
"""
_LONGEST_SEQUENCE = 256  # a laptop's


def write_starter_config(folder: Path, lake: str | None, base: str | None = None) -> Path:
    file = folder / "lakemill.yaml"
    if file.exists():
        raise UsageError(f"{file} already exists. Edit it, or choose another folder.")
    model = _adapting(folder, base) if base else _FROM_SCRATCH
    make_folder(folder if lake else folder / "lake")
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", folder.resolve().name).strip("-_")[:64] or "pipeline"
    path = _seen_from(folder, lake) if lake else "lake/"
    file.write_text(_TEMPLATE.format(name=json.dumps(name), lake=_quoted(path), model=model), encoding="utf-8")
    return file


def _adapting(folder: Path, base: str) -> str:
    """Write the settings that suit a pretrained model, given as a Hugging Face id, a folder or an s3:// URI."""
    from lakemill.providers.loading import load_training

    is_path = os.path.exists(base) or base.startswith((".", "/", "~"))
    suits = load_training().adaptation(os.path.abspath(os.path.expanduser(base)) if is_path else base)
    place = os.path.join(".", _seen_from(folder, base)) if is_path else base  # never to be taken for an id
    return _ADAPTING.format(place=_quoted(place), seq_len=min(suits.context, _LONGEST_SEQUENCE), lr=suits.lr)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("${", "$${")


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
