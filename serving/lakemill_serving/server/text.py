"""Turning tokens into text as they come, in whole characters, and ending it at a stop string."""

from collections.abc import Sequence
from itertools import product
from os.path import commonprefix

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_CONTEXT_TOKENS = 4  # some tokenizers drop the space that begins a text, so tokens are decoded after their neighbours


def _context(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """Take a prompt's last few tokens, from the start of a character, which has up to four bytes."""
    tails = [list(prompt[-_CONTEXT_TOKENS - extra :]) for extra in range(4)]
    # Under byte fallback an unfinished last character spoils the bytes before it, so also look without it.
    for unfinished, tail in product(range(4), tails):
        if not tokenizer.decode(tail[: -unfinished or None]).startswith(_UNFINISHED):
            return tail
    return tails[0]


class Detokenizer:
    """The text of the tokens that follow `before`, from a `DecodeStream`.

    That stream cannot be flushed, repeats a prompt that ends inside a character, and fails when a token changes the
    text before it. `rest` answers in those three cases.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._given = _context(tokenizer, before)
        self._held: list[int] = []  # the tokens after `_given`, whose text has not been given out
        self._repeats_prompt = tokenizer.decode(self._given).endswith(_UNFINISHED)
        self._stream = DecodeStream(self._given, skip_special_tokens=True)

    def add(self, token: int) -> str:
        """Return the text that this token completes. It is empty in the middle of a character."""
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises nothing narrower; under byte fallback, a bad byte spoils those before it
            text, self._stream = self.rest(), DecodeStream(self._held, skip_special_tokens=True)
        if not text:
            return ""
        if self._repeats_prompt:
            text, self._repeats_prompt = self.rest(), False
        self._given, self._held = self._held, []
        return text

    def rest(self) -> str:
        """Return the text that has not been given out, even if it ends inside a character."""
        old, new = (self._tokenizer.decode(ids) for ids in (self._given, self._given + self._held))
        return new[len(commonprefix([old, new])) :]  # noqa: RUF071 (these are not paths)


class StopFilter:
    """Holds back text for as long as it could be the beginning of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.stopped = False

    def add(self, text: str, *, last: bool = False) -> str:
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        undecided = (start for start in range(len(text)) if any(s.startswith(text[start:]) for s in self._stops))
        cut = len(text) if last else next(undecided, len(text))
        self._held = text[cut:]
        return text[:cut]
