"""Taking a pretrained tokenizer whole: with the tokens that it adds, its special tokens and its chat template."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from lakemill import hub
from lakemill.chat.encoding import template_with_headings
from lakemill.chat.template import named_tokens
from lakemill.config import Config
from lakemill.config.curation import PLAIN_TEMPLATE
from lakemill.config.operations import S3
from lakemill.errors import UsageError
from lakemill.storage import locate
from lakemill_etl.tokenizing.folder import CONFIG, END_OF_DOCUMENT, MODEL, PLAIN_CLASS, TokenizerFiles, with_template
from lakemill_etl.tokenizing.named_classes import as_transformers_loads

_USUAL_ENDS = (END_OF_DOCUMENT, "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "<EOS>", "<eod>", "[SEP]")
_TOKEN_MAP, _TEMPLATE, _MODEL_CONFIG = "special_tokens_map.json", "chat_template.jinja", "config.json"
_COMPANIONS = (CONFIG, _MODEL_CONFIG, _TOKEN_MAP, _TEMPLATE)
# These name code to run, or files on the machine that saved them.
_NOT_KEPT = {"auto_map", "name_or_path", "is_local", "local_files_only", "fast_tokenizer_files"}


def configured(config: Config) -> TokenizerFiles | None:
    """Take the tokenizer that a config names, if it names one."""
    if not (reference := config.tokenizer.from_ or config.model.from_):
        return None
    files = take(reference, "tokenizer.from" if config.tokenizer.from_ else "model.from", config.s3)
    if not (place := config.tokenizer.chat_template):
        return files
    tokenizer = Tokenizer.from_buffer(files.model)
    template = template_with_headings(tokenizer) if place == PLAIN_TEMPLATE else _template_at(place, config.s3)
    return TokenizerFiles.of(tokenizer, with_template(files.settings, template))


def take(reference: str, key: str, s3: S3 | None = None) -> TokenizerFiles:
    """The tokenizer of a Hugging Face id, a folder or a tokenizer.json. `key` is the setting that names it."""
    if not reference.startswith("s3://"):
        return _take(Path(reference) if os.path.isabs(reference) else _download(reference, key), reference, key)
    place = locate(reference, s3)
    file = place / MODEL if place.children() or not place.exists() else place
    if not file.exists():
        raise _absent(key, reference, file.uri)
    with TemporaryDirectory(prefix="lakemill-") as scratch:  # not `fetch`, which would bring a model's weights too
        beside = file.at(file.uri.rpartition("/")[0])
        for each, name in [(file, MODEL), *((beside / name, name) for name in _COMPANIONS)]:
            if each.exists():
                (Path(scratch) / name).write_bytes(each.read_bytes())
        return _take(Path(scratch), reference, key)


def _absent(key: str, reference: str, file: object) -> UsageError:
    return UsageError(
        f"{key} is {reference}, but {file} does not exist. Set tokenizer.from to a tokenizer.json, a folder "
        "with one (transformers' save_pretrained writes it), or a Hugging Face id."
    )


def _take(path: Path, reference: str, key: str) -> TokenizerFiles:
    file = path / MODEL if path.is_dir() else path
    if not file.is_file():
        raise _absent(key, reference, file)
    shown = f"The tokenizer of {reference}" if reference.startswith("s3://") else file
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # tokenizers raises nothing narrower
        raise UsageError(f"{shown} is not a tokenizer.json ({error}). Correct {key}.") from None
    settings = _settings(file.parent)
    theirs = as_transformers_loads(tokenizer, file, settings)
    if theirs is None or not settings.get("tokenizer_class"):
        settings["tokenizer_class"] = PLAIN_CLASS
    tokenizer = theirs or tokenizer
    end = _special(tokenizer, settings, file.parent, "eos_token")
    end = end or next((name for name in _USUAL_ENDS if tokenizer.token_to_id(name) is not None), None)
    if end is None:
        raise UsageError(
            f"{shown} has no end-of-document token that lakemill knows. Name one of its tokens as eos_token in a "
            f"{CONFIG} beside it."
        )
    if "bos_token" not in settings and (begin := _special(tokenizer, settings, file.parent, "bos_token")):
        settings["bos_token"] = begin
    return TokenizerFiles.of(tokenizer, settings | {"eos_token": end})


def _settings(folder: Path) -> dict[str, Any]:
    """Gather into one tokenizer_config.json what `transformers` would read from several files."""
    found = _json(folder / _TOKEN_MAP) | _json(folder / CONFIG)
    settings = {key: value for key, value in found.items() if key not in _NOT_KEPT and not key.endswith("_file")}
    if "auto_map" in found:
        settings["tokenizer_class"] = PLAIN_CLASS
    if (folder / _TEMPLATE).is_file():
        settings["chat_template"] = _template_at(str(folder / _TEMPLATE), None)
    return settings | named_tokens(settings)


def _special(tokenizer: Tokenizer, settings: dict[str, Any], folder: Path, role: str) -> str | None:
    if (token := settings.get(role)) and tokenizer.token_to_id(str(token)) is not None:
        return token
    token_id = _json(folder / _MODEL_CONFIG).get(f"{role}_id")
    token_id = token_id[0] if isinstance(token_id, list) and token_id else token_id
    added = tokenizer.get_added_tokens_decoder()
    return added[token_id].content if isinstance(token_id, int) and token_id in added else None


def _template_at(place: str, s3: S3 | None) -> str:
    try:
        return locate(place, s3).read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise UsageError(
            f"Cannot read the chat template {place}: {cause}. Set tokenizer.chat_template to a Jinja file, or to plain."
        ) from None


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _download(repository: str, key: str) -> Path:
    """Asks the Hub only for what is not cached, so that later runs need no network and keep their tokenizer."""
    try:
        model = hub.fetch(repository, MODEL, cache_first=True)
        if model is None:
            raise UsageError(f"{repository} has no {MODEL}. Set tokenizer.from to a model or folder that has one.")
        for name in _COMPANIONS:
            hub.fetch(repository, name, revision=model.parent.name, cache_first=True, optional=True)
    except hub.HubError as cause:
        raise UsageError(
            f'{key} is "{repository}", which is no file or folder here, and Hugging Face did not give it ({cause}). '
            "Check the name and the network; a gated model needs HF_TOKEN. With HF_HUB_OFFLINE=1, the cache serves."
        ) from None
    return model
