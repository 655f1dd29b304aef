"""Turning tokens into text as they come, in whole characters, and ending it at a stop string."""

from collections.abc import Sequence
from os.path import commonprefix

from tokenizers import Tokenizer

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_CONTEXT_TOKENS = 4  # some tokenizers drop the space that begins a text, so tokens are decoded after their neighbours


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        # A character has up to four bytes, so one of these begins with a whole one.
        tails = [list(before[-_CONTEXT_TOKENS - extra :]) for extra in range(4)]
        self._ids = next((ids for ids in tails if not tokenizer.decode(ids).startswith(_UNFINISHED)), tails[0])
        self._given = len(self._ids)  # the text of this many of `_ids` has been given out

    def add(self, token: int) -> str:
        """The text that this token completes. It is empty in the middle of a character."""
        self._ids.append(token)
        text = self.rest()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._ids = self._ids[self._given :]
        self._given = len(self._ids)
        return text

    def rest(self) -> str:
        """What has not been given out, whole or not."""
        old, new = (self._tokenizer.decode(ids) for ids in (self._ids[: self._given], self._ids))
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
