"""A model that is ready to answer, and the names under which the server offers its models."""

import threading
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from lakemill.chat.encoding import ChatEncoder, opening_ids
from lakemill.chat.template import ChatTemplate, template_in
from lakemill.errors import UsageError
from lakemill_serving.loading import LoadedModel
from lakemill_serving.server import fast_layers, packed
from lakemill_serving.server.lengths import TokenFloor

PREVIEW = "preview"

# `transformers` changes process-wide state while it builds a model. One at a time also bounds the memory in use.
loading_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class ServedModel:
    """A model with its tokenizer, ready to answer.

    It never changes once built: a request holds on to one, and so keeps its weights through any swap.
    """

    model: Any
    tokenizer: Tokenizer
    label: str  # names these very weights, such as "handbook:3" or "preview:step-150"
    version: int | None
    end_ids: tuple[int, ...]
    tokenizer_config: dict[str, Any] = field(default_factory=dict)  # its chat template, and the tokens that it names
    created: int = field(default_factory=lambda: int(time.time()))

    @classmethod
    def build(
        cls, model: Any, tokenizer_json: str, tokenizer_config: dict[str, Any], label: str, version: int | None = None
    ) -> "ServedModel":
        tokenizer = Tokenizer.from_str(tokenizer_json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # an end-of-document marker in a prompt is text, as it is in training
        packed.use_packed_attention(model, label)
        fast_layers.install(model)
        ends = model.generation_config.eos_token_id
        return cls(
            model, tokenizer, label, version, (ends,) if isinstance(ends, int) else tuple(ends or ()), tokenizer_config
        )

    @classmethod
    def of(cls, loaded: LoadedModel, label: str) -> "ServedModel":
        if not hasattr(loaded.tokenizer, "backend_tokenizer"):
            raise UsageError(f"{loaded.name} has no tokenizer.json, which the server needs. Save its tokenizer as one.")
        tokenizer_json = loaded.tokenizer.backend_tokenizer.to_str()
        return cls.build(loaded.model, tokenizer_json, loaded.tokenizer_config, label, loaded.version)

    @cached_property
    def opening_ids(self) -> list[int]:
        return opening_ids(self.tokenizer)

    @property
    def can_chat(self) -> bool:
        return template_in(self.tokenizer_config) is not None

    @cached_property
    def chat(self) -> ChatEncoder | None:
        """Made at the first chat request. Raises TemplateRefusal if the template is broken."""
        template = ChatTemplate.of(self.tokenizer_config)
        return ChatEncoder(self.tokenizer.to_str(), template) if template else None

    @cached_property
    def token_floor(self) -> TokenFloor:
        """Made at the first long prompt, since it reads the whole vocabulary."""
        return TokenFloor.of(self.tokenizer)

    @property
    def context(self) -> int:
        return int(getattr(self.model.config, "max_position_embeddings", None) or 2048)

    @property
    def vocabulary(self) -> int:
        return int(self.model.config.vocab_size)


class ServedModels:
    """The server's models, by the names that clients ask for. Readers take no lock: a change replaces the mapping."""

    def __init__(self, default: str, expected: tuple[str, ...] = ()) -> None:
        self.default = default  # answers a request that names no model, and decides readiness
        self.expected = (default, *expected)  # the names that may hold a model later
        self.by_name: dict[str, ServedModel] = {}
        self.erased: frozenset[int] = frozenset()  # the served versions that the registry marks as erased
        self._writing = threading.Lock()

    def put(self, name: str, served: ServedModel | None) -> None:
        with self._writing:
            models = {**self.by_name, name: served}
            self.by_name = {key: found for key in self.expected if (found := models.get(key))}

    def find(self, name: str) -> ServedModel | None:
        """Look a model up by its name here, such as "champion", by its label or by its version."""
        models = self.by_name
        named = (each for each in models.values() if name in (each.label, each.version and str(each.version)))
        return models.get(name) or next(named, None)
