"""The model under study, and the checks that turn a user's text into its tokens and heads."""

import os
import re
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lakemill.errors import UsageError
from lakemill_serving.interpret.activations import last_stream, logits, run
from lakemill_serving.interpret.network import Network, network_of
from lakemill_serving.loading import ConfigSource, load_model

# A REF, or a loaded model with its tokenizer.
ModelSource: TypeAlias = str | os.PathLike[str] | tuple[PreTrainedModel, PreTrainedTokenizerBase]

_LONGEST_RUN = 32  # of tokens, none of which ends where a character does


class Head(NamedTuple):
    layer: int
    head: int

    def __str__(self) -> str:
        return f"{self.layer}.{self.head}"


@dataclass(frozen=True)
class Subject:
    """The model under study, with its tokenizer and its name for messages."""

    name: str
    network: Network
    tokenizer: Any

    def encode(self, text: str, what: str = "The prompt") -> list[int]:
        if not text:
            raise UsageError(f"{what} is empty. Give some text.")
        ids = self._ids(text, special=True)
        if not ids:
            raise UsageError(f"{what} has no tokens in {self.name}. Give some other text.")
        if len(ids) > self.network.context:
            raise UsageError(
                f"{what} is {len(ids):,} tokens, and {self.name} reads at most {self.network.context:,}. Shorten it."
            )
        if max(ids) >= len(self.network.unembedding):
            raise UsageError(f"{what} has token {max(ids)}, which {self.name} lacks. Use the model's own tokenizer.")
        return ids

    def pieces(self, ids: list[int]) -> list[str]:
        """Each token as text. A character that spans tokens is shown at the first, and as "…" at the others."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        pieces: list[str] = []
        while (start := len(pieces)) < len(ids):
            runs = (ids[start:stop] for stop in range(start + 1, min(start + _LONGEST_RUN, len(ids)) + 1))
            run = next((run for run in runs if "\ufffd" not in decode(run)), ids[start : start + 1])
            spelling, text = self.tokenizer.convert_ids_to_tokens(run[0]), decode(run)
            if len(run) == 1:
                pieces.append(spelling.replace("▁", " ") if spelling.startswith("▁") else text)
                continue
            # A character belongs to the token that holds its first byte. An unfinished one decodes as one mark.
            begun = [min(len(re.sub("\ufffd+$", "?", decode(run[:count]))), len(text)) for count in range(len(run) + 1)]
            pieces += [text[low:high] or "…" for low, high in pairwise(begun)]
        return pieces

    def continuation(self, prompt: str, text: str) -> list[int]:
        """The tokens of `text` after `prompt`. Some tokenizers spell a word differently at the start of a text."""
        before, whole = self._ids(prompt), self._ids(prompt + text)
        return whole[len(before) :] if whole[: len(before)] == before else self._ids(text)

    def answers(self, prompt: str, answer: str, against: str) -> tuple[int, int]:
        right, wrong = self._one_token(prompt, answer), self._one_token(prompt, against)
        if right == wrong:
            raise UsageError(f"{answer!r} and {against!r} are the same token. Compare two different answers.")
        return right, wrong

    def spacing_warnings(self, prompt: str, *answers: str) -> list[str]:
        return [
            f"{answer!r} has no leading space, so it continues the prompt's last word. A new word is {' ' + answer!r}."
            for answer in answers
            if prompt[-1:].isalnum() and answer[:1].isalpha() and len(self.continuation(prompt, " " + answer)) == 1
        ]

    def head(self, name: str) -> Head:
        layers, heads = self.network.layers, self.network.heads
        match = re.fullmatch(r"([0-9]{1,6})\.([0-9]{1,6})", name.strip()) if isinstance(name, str) else None
        if not match or int(match[1]) >= layers or int(match[2]) >= heads:
            raise UsageError(
                f"{self.name} has no head {name!r}. Name a head as the text LAYER.HEAD, "
                f"from 0.0 to {layers - 1}.{heads - 1}."
            )
        return Head(int(match[1]), int(match[2]))

    def _one_token(self, prompt: str, text: str) -> int:
        ids = self.continuation(prompt, text)
        if len(ids) == 1 and ids[0] < len(self.network.unembedding):
            return ids[0]
        if len(ids) <= 1:
            raise UsageError(f"The answer {text!r} is no token of {self.name}. Give one token, such as ' the'.")
        pieces = self.pieces(ids)
        spaced = len(self.continuation(prompt, " " + text)) == 1
        raise UsageError(
            f"The answer {text!r} is {len(ids)} tokens in {self.name} ({', '.join(map(repr, pieces))}), and a logit "
            f"difference compares single tokens. Use {' ' + text if spaced else pieces[0]!r} or another single token."
        )

    def _ids(self, text: str, *, special: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError(f"{text[:60]!a} is not valid Unicode. Give the text as UTF-8.") from None
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)


def open_subject(model: ModelSource, config: ConfigSource) -> Subject:
    if isinstance(model, str | os.PathLike):
        loaded = load_model(os.fspath(model), config)
        subject = Subject(loaded.name, network_of(loaded.model), loaded.tokenizer)
    elif isinstance(model, tuple) and len(model) == 2:
        network = network_of(model[0])
        subject = Subject(model[0].name_or_path or "the model", network, model[1])
    else:
        raise UsageError("Give the model as a REF, such as 'champion', or as a (model, tokenizer) pair.")
    _check_replay(subject)
    return subject


def _check_replay(subject: Subject) -> None:
    """Refuse a model whose own forward pass differs from ours, as it would with an unknown architectural option."""
    network = subject.network
    ids = torch.arange(min(4, network.context, len(network.unembedding)))[None]
    training = network.model.training
    try:
        expected = network.model.eval()(ids, attention_mask=torch.ones_like(ids), logits_to_keep=1).logits[:, -1]
    finally:
        network.model.train(training)
    if not expected.isfinite().all():
        raise UsageError(f"{subject.name} gives logits that are not finite: its weights are damaged. Use another.")
    ours = logits(network, last_stream(network, run(network, ids, keep=())))
    if not (ours - expected).abs().max() <= 1e-3 * max(1.0, expected.abs().max().item()):
        raise UsageError(
            f"{subject.name} computes something other than a standard {network.model.config.model_type} model, so its "
            "activations cannot be replayed. Remove any hooks or adapters from it."
        )


def as_list(value: Any) -> list[Any]:
    """Make a list of an argument that may be one text, several or none."""
    return [value] if isinstance(value, str) else list(value or ())
