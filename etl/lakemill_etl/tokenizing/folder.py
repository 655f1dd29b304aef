"""A tokenizer as the files that ship with a model, and fitting a new one."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from lakemill.chat.encoding import ChatEncoder
from lakemill.chat.template import FIXED_DATE, TURN_END, TURN_START, WITH_MARKERS, ChatTemplate, named_tokens
from lakemill.storage import Location
from lakemill.storage.hashing import digest

END_OF_DOCUMENT = "<|endoftext|>"
MODEL, CONFIG = "tokenizer.json", "tokenizer_config.json"
PLAIN_CLASS = "PreTrainedTokenizerFast"  # it does what tokenizer.json says, beside any model


@dataclass(frozen=True)
class TokenizerFiles:
    model: bytes
    config: bytes

    @classmethod
    def read(cls, model_file: Location) -> Self:
        folder = replace(model_file, uri=model_file.uri.rpartition("/")[0])
        return cls(model_file.read_bytes(), (folder / CONFIG).read_bytes())

    @classmethod
    def of(cls, tokenizer: Tokenizer, settings: dict[str, Any]) -> Self:
        """Make the files of a tokenizer that never pads, cuts or draws at random. `settings` name its `eos_token`."""
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        end = named_tokens(settings)["eos_token"]
        added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        edges = {key: getattr(added[end], key) for key in ("single_word", "lstrip", "rstrip")} if end in added else {}
        tokenizer.add_special_tokens([AddedToken(end, special=True, normalized=False, **edges)])
        return cls(tokenizer.to_str().encode(), _as_json(settings))

    def write(self, folder: Location) -> Location:
        (folder / CONFIG).write_bytes(self.config)
        (folder / MODEL).write_bytes(self.model)
        return folder / MODEL

    @cached_property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.config)

    @property
    def end_token(self) -> str:
        return named_tokens(self.settings)["eos_token"]

    @cached_property
    def content_id(self) -> str:
        """Hash what a model depends on. Of the config, that is the template and the tokens that it names.

        Without a template or a pad token, this is the id that the first release gave, so its models stay.
        """
        tokens, template = named_tokens(self.settings), self.settings.get("chat_template")
        parts: list[Any] = [self.model, _as_json(_plain_settings(self.end_token, tokens.get("bos_token")))]
        if template or tokens.get("pad_token", self.end_token) != self.end_token:
            parts.append(_as_json({"template": template, **dict(sorted(tokens.items()))}))
        return digest([hashlib.sha256(data).hexdigest() for data in parts])

    def has_ids_of(self, other: "TokenizerFiles") -> bool:
        """Whether each id means the same in both, whatever else they add to a text."""
        return Tokenizer.from_buffer(self.model).get_vocab() == Tokenizer.from_buffer(other.model).get_vocab()

    def chat_encoder(self) -> ChatEncoder | None:
        template = ChatTemplate.of(self.settings, lambda: FIXED_DATE)
        return ChatEncoder(self.model.decode(), template) if template else None


def fit(texts: Iterable[str], vocab_size: int, *, chat: bool = False) -> TokenizerFiles:
    """Fit a byte-level BPE. With `chat`, it gets turn markers and a template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_DOCUMENT, *[TURN_START, TURN_END] * chat],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    settings = _plain_settings(END_OF_DOCUMENT)
    return TokenizerFiles.of(tokenizer, with_template(settings, WITH_MARKERS) if chat else settings)


def with_template(settings: dict[str, Any], template: str) -> dict[str, Any]:
    """Add a chat template. `apply_chat_template` needs the markers that it writes to be read as markers."""
    return settings | {"chat_template": template, "split_special_tokens": False}


def _plain_settings(end: str, begin: str | None = None) -> dict[str, Any]:
    """The config of a fitted tokenizer. Stored ids are hashes of it, so it must never change."""
    return {
        "tokenizer_class": PLAIN_CLASS,
        "eos_token": end,
        "bos_token": begin or end,
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }


def _as_json(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, indent=1).encode()
