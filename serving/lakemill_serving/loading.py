"""Loading a model with `transformers`, from the registry, a folder or Hugging Face."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer

from lakemill.config import Config
from lakemill.errors import UsageError
from lakemill.registry.registry import CHALLENGER, CHAMPION, Registry, Version
from lakemill.storage.home import Home

log = logging.getLogger(__name__)

ConfigSource = Config | Callable[[], Config] | None


@dataclass(frozen=True)
class LoadedModel:
    model: Any  # a transformers causal language model, in eval mode
    tokenizer: Any
    name: str
    version: int | None = None
    erased: bool = False  # the version is marked so in the registry


def load_model(ref: str, config: ConfigSource = None, *, device: str = "cpu") -> LoadedModel:
    """Load the model that an alias, a version, a folder or a Hugging Face id names. The first two need `config`."""
    if ref not in (CHAMPION, CHALLENGER) and not ref.isdecimal():
        if "/" in ref or os.path.isdir(ref):
            return load_folder(os.path.expanduser(ref), ref, device=device)
        # A bare word is an alias if the registry has it, and otherwise an id such as "gpt2".
        try:
            registry = _registry(ref, config)
            version = registry.resolve(ref)
        except UsageError as unknown:
            try:
                return load_folder(ref, ref, device=device)
            except UsageError:
                raise UsageError(f'"{ref}" is no folder and no Hugging Face model. {unknown}') from None
    else:
        registry = _registry(ref, config)
        version = registry.resolve(ref)
    if version.erased_warning:
        log.warning("%s", version.erased_warning)
    return load_version(registry, version, device=device)


def load_version(registry: Registry, version: Version, *, device: str = "cpu") -> LoadedModel:
    with registry.weights(version) as folder:
        loaded = load_folder(folder, f"{registry.name} version {version.number}", device=device)
    return LoadedModel(loaded.model, loaded.tokenizer, loaded.name, version.number, version.erased)


def load_folder(folder: str | Path, name: str, *, device: str = "cpu") -> LoadedModel:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if str(folder).startswith((".", "/")) and not (Path(folder) / "config.json").exists():
        raise UsageError(f"{folder} is not a model folder: it has no config.json. `lakemill models export` writes one.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load {name}: {cause}\nName an alias, a version, a model folder or a Hugging Face model id."
        ) from error
    model, report = loaded
    if report["missing_keys"]:  # transformers would fill them at random
        raise UsageError(f"Cannot load {name}: its weights lack {min(report['missing_keys'])}. Export it again.")
    return LoadedModel(model.to(device).eval(), tokenizer, name)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _registry(ref: str, config: ConfigSource) -> Registry:
    if config is None:
        raise UsageError(f'"{ref}" names a registered model, so it needs the config of its pipeline.')
    return Registry(Home.open(config() if callable(config) else config, create=False))
