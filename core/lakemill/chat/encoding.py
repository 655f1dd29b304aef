"""From a conversation to token ids, with a mask over the answers. Only the template can write a special token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from tokenizers import Encoding, Tokenizer

from lakemill.chat.template import WITH_HEADINGS, ChatTemplate, Placed, Rendered, TemplateRefusal
from lakemill.chat.transcript import ASSISTANT, USER, Message


@dataclass(frozen=True)
class EncodedConversation:
    ids: np.ndarray
    mask: np.ndarray  # true for the tokens of the answers, and for the marker that ends each
    offsets: np.ndarray  # for each of those tokens, how many characters of the answers come before it


@dataclass(frozen=True)
class _Tokens:
    ids: np.ndarray
    spans: np.ndarray  # [tokens, 2], in characters

    @classmethod
    def of(cls, encoding: Encoding, shift: int = 0) -> "_Tokens":
        return cls(np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64).reshape(-1, 2) + shift)

    def overlapping(self, placed: Placed) -> slice:
        first = int(self.spans[:, 1].searchsorted(placed.start, "right"))
        return slice(first, max(int(self.spans[:, 0].searchsorted(placed.stop)), first))


class ChatEncoder:
    """Gives the ids that `apply_chat_template` gives, except that a marker spelled inside a message stays text."""

    def __init__(self, tokenizer_json: str, template: ChatTemplate) -> None:
        self._json, self._template = tokenizer_json, template
        self._tokenizer = _bare(tokenizer_json)
        added = self._tokenizer.get_added_tokens_decoder()
        self._is_special = np.zeros(max(self._tokenizer.get_vocab().values()) + 1, bool)
        self._is_special[[number for number, token in added.items() if token.special]] = True
        self._markers = {number for number, token in added.items() if not token.content.isspace()}

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Encode a conversation for the model to answer."""
        return self._tokens(self._template.render(messages, prompt=True)).ids.tolist()

    def encode(self, messages: Sequence[Message]) -> EncodedConversation:
        """Encode a conversation to learn from or to be scored on."""
        rendered = self._template.render(messages)
        tokens = self._tokens(rendered)
        mask, offsets, before = np.zeros(len(tokens.ids), bool), np.zeros(len(tokens.ids), np.int64), 0
        for placed, following in pairwise([*rendered.contents, Placed(-1, len(rendered.text), len(rendered.text))]):
            if messages[placed.message].role == ASSISTANT:
                own = tokens.overlapping(placed)
                between = range(own.stop, tokens.overlapping(following).start)
                end = next((index + 1 for index in between if tokens.ids.item(index) in self._markers), own.stop)
                mask[own.start : end] = True
                size = placed.stop - placed.start
                offsets[own.start : end] = before + (tokens.spans[own.start : end, 0] - placed.start).clip(0, size)
                before += size
        mask[:1] = False  # nothing predicts the first token
        if not mask.any():
            raise TemplateRefusal("it leaves out the answers")
        return EncodedConversation(tokens.ids, mask, offsets[mask])

    def turn_end(self) -> int | None:
        """Find the token with which the template ends an answer, if it has one."""
        example = self.encode([Message(USER, "Why?"), Message(ASSISTANT, "Because.")])
        last = int(example.ids[example.mask][-1])
        return last if last in self._markers else None

    def opens_answers(self) -> bool:
        """Whether a prompt goes on to where an answer begins, so that a model is asked as it was taught."""
        question = [Message(USER, "Why?")]
        taught = self._template.render([*question, Message(ASSISTANT, "Because.")])
        asked = self._template.render(question, prompt=True).text
        is_whole = asked.rstrip() == taught.text[: taught.contents[-1].start].rstrip()
        return is_whole or asked != self._template.render(question).text

    def _tokens(self, rendered: Rendered) -> _Tokens:
        text = rendered.text
        tokens = _Tokens.of(self._tokenizer.encode_batch([text])[0])  # unlike `encode`, this lets other threads run
        special, spelled = self._is_special[tokens.ids], np.zeros(len(tokens.ids), bool)
        for placed in rendered.contents:
            own = tokens.overlapping(placed)
            spelled[own] = special[own]
        for index in np.flatnonzero(spelled):  # one of the template's may have taken in a message's white space
            start, stop = tokens.spans[index]
            start += len(text[start:stop]) - len(text[start:stop].lstrip())
            spelled[index] = any(each.start <= start < each.stop for each in rendered.contents)
        return self._spelled_out(text, tokens, special & ~spelled, spelled) if spelled.any() else tokens

    def _spelled_out(self, text: str, tokens: _Tokens, own: np.ndarray, spelled: np.ndarray) -> _Tokens:
        """Encode as plain text each stretch between the template's `own` markers that has a `spelled` one."""
        parts = []
        for low, high in pairwise([0, *np.flatnonzero(own | np.roll(own, 1)).tolist(), len(own)]):
            part = _Tokens(tokens.ids[low:high], tokens.spans[low:high])
            if spelled[low:high].any():
                start, stop = part.spans[0, 0], part.spans[-1, 1]
                part = _Tokens.of(self._literal.encode_batch([text[start:stop]])[0], start)
            parts.append(part)
        return _Tokens(np.concatenate([part.ids for part in parts]), np.concatenate([part.spans for part in parts]))

    @cached_property
    def _literal(self) -> Tokenizer:
        tokenizer = _bare(self._json)
        tokenizer.encode_special_tokens = True
        return tokenizer


def opening_ids(tokenizer: Tokenizer) -> list[int]:
    """List the tokens that a tokenizer puts before every text, such as `<s>`."""
    encoding = tokenizer.encode("a")
    return encoding.ids[: next((n for n, sequence in enumerate(encoding.sequence_ids) if sequence is not None), 0)]


def template_with_headings(tokenizer: Tokenizer) -> str:
    """Write a template for a tokenizer that has none. It begins as the tokenizer begins any text."""
    opening = "".join(tokenizer.id_to_token(number) or "" for number in opening_ids(tokenizer))
    return (f"{{{{ {opening!r} }}}}" if opening else "") + WITH_HEADINGS


def _bare(tokenizer_json: str) -> Tokenizer:
    """Load a tokenizer that adds no token, cuts no text and trims no offset."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = None
    return tokenizer
