"""Encoding texts as token ids: by fastokens where it agrees with tokenizers, and otherwise by tokenizers."""

import os
from functools import cached_property, lru_cache
from itertools import chain

import fastokens
import numpy as np
from tokenizers import Tokenizer

from lakemill.chat.encoding import opening_ids

_SAMPLED_TEXTS, _SAMPLED_CHARACTERS = 12, 1500
# Where tokenizers are known to part ways: runs of white space, digits, contractions, combining marks, other scripts.
PROBE = "  It's  12345.6\r\n\n\tWE'LL naïve nai\u0308ve ｆｕｌｌ\u00a0日本語 ไทย 🙂\x00 "

Encoded = tuple[np.ndarray, np.ndarray]  # all ids, and where each text's begin: [texts + 1]


class FastokensMismatch(Exception):
    """fastokens cannot stand in for tokenizers. The message completes the words "fastokens ..."."""


class Encoder:
    def __init__(self, model: bytes, end: int) -> None:
        self._model, self._end = model, end
        self._reference = Tokenizer.from_buffer(model)
        self._reference.encode_special_tokens = True  # a marker inside a document is only text
        self._opening = np.array(opening_ids(self._reference), np.uint32)
        self._marker = self._reference.id_to_token(end) or ""

    def encode(self, texts: list[str], *, fast: bool) -> Encoded:
        """Encode each text, between the tokenizer's opening and the end token, which the text cannot spell."""
        ids, offsets = self._quickly(texts) if fast else self._slowly(texts)
        # Some vocabularies hold the marker as an ordinary piece too, or use it for unknown text.
        if len(markers := np.flatnonzero(ids == self._end)):
            spelled = self._spelled_end()
            places = np.repeat(markers - np.arange(len(markers)), len(spelled))
            ids = np.insert(np.delete(ids, markers), places, np.tile(spelled, len(markers)))
            offsets = offsets + np.searchsorted(markers, offsets) * (len(spelled) - 1)
        ids, offsets = np.insert(ids, offsets[1:], self._end), offsets + np.arange(len(offsets))
        if count := len(self._opening):
            ids = np.insert(ids, np.repeat(offsets[:-1], count), np.tile(self._opening, len(texts)))
        return ids, offsets + count * np.arange(len(offsets))

    def check(self, texts: list[str]) -> None:
        """Compare the two libraries on a sample of the texts, half of which is drawn from those beyond ASCII."""
        sample = [PROBE + self._marker]
        for pool in (texts, [text for text in texts if not text.isascii()]):
            step = len(pool) * 2 // _SAMPLED_TEXTS + 1
            sample += [text[:_SAMPLED_CHARACTERS] for text in pool[::step]]
        if not all(map(np.array_equal, self._quickly(sample), self._slowly(sample))):
            raise FastokensMismatch("gives other ids than tokenizers for some text")

    def _quickly(self, texts: list[str]) -> Encoded:
        try:
            ids, offsets = self._fast.encode_batch_flat(texts, add_special_tokens=False, split_special_tokens=True)
        except (FastokensMismatch, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in Rust is no Exception; its message may quote the text
            raise FastokensMismatch(f"failed on some text ({type(error).__name__})") from None
        return np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")

    def _slowly(self, texts: list[str]) -> Encoded:
        documents = [each.ids for each in self._reference.encode_batch_fast(texts, add_special_tokens=False)]
        offsets = np.cumsum([0, *map(len, documents)])
        return np.fromiter(chain.from_iterable(documents), np.uint32, offsets[-1]), offsets

    @cached_property
    def _fast(self) -> fastokens.Tokenizer:
        for name in ("FASTOKENS_BPE_THREADS", "RAYON_NUM_THREADS"):  # Spark runs a task on each core already
            os.environ.setdefault(name, "1")
        try:
            return fastokens.Tokenizer.from_json_str(self._model.decode())
        except Exception as error:
            raise FastokensMismatch(f"does not support this tokenizer ({str(error)[:100]})") from None

    def _spelled_end(self) -> np.ndarray:
        ids, _ = self._slowly(list(self._marker))
        return ids[ids != self._end]


@lru_cache(maxsize=1)
def encoder_for(model: bytes, end: int) -> Encoder:
    return Encoder(model, end)
