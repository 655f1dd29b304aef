"""A tokenizer as the files that ship with a model: fitted here, or taken from elsewhere and made uniform."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from lakemill import hub
from lakemill.config.operations import S3
from lakemill.errors import UsageError
from lakemill.storage import Location, locate
from lakemill.storage.hashing import digest

END_OF_DOCUMENT = "<|endoftext|>"
_USUAL_ENDS = (END_OF_DOCUMENT, "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "<EOS>", "<eod>", "[SEP]")
_MODEL, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_COMPANIONS = (_CONFIG, "special_tokens_map.json", "config.json")  # they name its special tokens


@dataclass(frozen=True)
class TokenizerFiles:
    model: bytes
    config: bytes

    @classmethod
    def read(cls, model_file: Location) -> Self:
        folder = replace(model_file, uri=model_file.uri.rpartition("/")[0])
        return cls(model_file.read_bytes(), (folder / _CONFIG).read_bytes())

    @classmethod
    def of(cls, tokenizer: Tokenizer, end: str, begin: str | None = None) -> Self:
        """Make a tokenizer's files such that, whoever loads them, they give exactly the ids in the shards."""
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if tokenizer.num_special_tokens_to_add(False):
            tokenizer.post_processor = None
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        tokenizer.add_special_tokens([AddedToken(end, special=True, normalized=False)])
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": end,
            "bos_token": begin or end,
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        return cls(tokenizer.to_str().encode(), json.dumps(config, indent=1).encode())

    def write(self, folder: Location) -> Location:
        (folder / _CONFIG).write_bytes(self.config)
        (folder / _MODEL).write_bytes(self.model)
        return folder / _MODEL

    @property
    def content_id(self) -> str:
        return digest([hashlib.sha256(data).hexdigest() for data in (self.model, self.config)])

    @property
    def end_token(self) -> str:
        return json.loads(self.config)["eos_token"]


def fit(texts: Iterable[str], vocab_size: int) -> TokenizerFiles:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_DOCUMENT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return TokenizerFiles.of(tokenizer, END_OF_DOCUMENT)


def take(reference: str, key: str, s3: S3 | None = None) -> TokenizerFiles:
    """The tokenizer of a Hugging Face id, a folder or a tokenizer.json. `key` is the setting that names it."""
    if not reference.startswith("s3://"):
        return _take(Path(reference) if os.path.isabs(reference) else _download(reference, key), reference, key)
    place = locate(reference, s3)
    file = place / _MODEL if place.children() or not place.exists() else place
    if not file.exists():
        raise _absent(key, reference, file.uri)
    with TemporaryDirectory(prefix="lakemill-") as scratch:  # not `fetch`, which would bring a model's weights too
        beside = file.at(file.uri.rpartition("/")[0])
        for each, name in [(file, _MODEL), *((beside / name, name) for name in _COMPANIONS)]:
            if each.exists():
                (Path(scratch) / name).write_bytes(each.read_bytes())
        return _take(Path(scratch), reference, key)


def _absent(key: str, reference: str, file: object) -> UsageError:
    return UsageError(
        f"{key} is {reference}, but {file} does not exist. Set tokenizer.from to a tokenizer.json, a folder "
        "with one (transformers' save_pretrained writes it), or a Hugging Face id."
    )


def _take(path: Path, reference: str, key: str) -> TokenizerFiles:
    file = path / _MODEL if path.is_dir() else path
    if not file.is_file():
        raise _absent(key, reference, file)
    shown = f"The tokenizer of {reference}" if reference.startswith("s3://") else file
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # tokenizers raises nothing narrower
        raise UsageError(f"{shown} is not a tokenizer.json ({error}). Correct {key}.") from None
    end = _special(tokenizer, file.parent, "eos_token")
    end = end or next((name for name in _USUAL_ENDS if tokenizer.token_to_id(name) is not None), None)
    if end is None:
        raise UsageError(
            f"{shown} has no end-of-document token that lakemill knows. Name one of its tokens as eos_token in a "
            f"{_CONFIG} beside it."
        )
    return TokenizerFiles.of(tokenizer, end, _special(tokenizer, file.parent, "bos_token"))


def _special(tokenizer: Tokenizer, folder: Path, role: str) -> str | None:
    for name in (_CONFIG, "special_tokens_map.json"):
        token = _json(folder / name).get(role)
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and tokenizer.token_to_id(token) is not None:
            return token
    token_id = _json(folder / "config.json").get(f"{role}_id")
    token_id = token_id[0] if isinstance(token_id, list) and token_id else token_id
    added = tokenizer.get_added_tokens_decoder()
    return added[token_id].content if isinstance(token_id, int) and token_id in added else None


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _download(repository: str, key: str) -> Path:
    """Asks the Hub only for what is not cached, so that later runs need no network and keep their tokenizer."""
    try:
        model = hub.fetch(repository, _MODEL, cache_first=True)
        for name in (_CONFIG, "config.json") if model else ():
            hub.fetch(repository, name, cache_first=True)
    except hub.HubError as cause:
        raise UsageError(
            f'{key} is "{repository}", which is no file or folder here, and Hugging Face did not give it ({cause}). '
            "Check the name and the network; a gated model needs HF_TOKEN."
        ) from None
    if model is None:
        raise UsageError(f"{repository} has no {_MODEL}. Set tokenizer.from to a model or folder that has one.")
    return model
