"""A floor under a text's number of tokens, found without tokenizing it, which takes some 75 bytes a character.

Each byte of a text lies in one token, which is no longer than the longest token with that byte in it. So a byte
accounts for at least one over that length, and the sum over the text can never exceed the true count.
"""

import json
import math
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from tokenizers import Tokenizer

_SPACE = "▁"  # SentencePiece's stand-in for a space
_KEEP_ALL = {"ByteLevel", "Digits", "Metaspace", "Punctuation", "Split"}  # pre-tokenizers that only split
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies spell these bytes as themselves, and the others, in order, from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class TokenFloor:
    shares: np.ndarray  # [256]: the least part of a token that each byte is; all 0 where there is no such floor
    composition: Literal["NFC"] | None = None
    marks_spaces: bool = False

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        """Derive the floor, which is 0 for a tokenizer that may drop text or fuse any amount of it into a token."""
        spec = json.loads(tokenizer.to_str())
        model, added = spec["model"], [token for token in spec["added_tokens"] if not token["special"]]
        normalizers = list(_steps(spec["normalizer"], "normalizers"))
        splitters = list(_steps(spec["pre_tokenizer"], "pretokenizers"))
        byte_level = any(step["type"] == "ByteLevel" for step in splitters)
        if not (
            model["type"] == "BPE"
            and not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
            and all(map(_keeps_text, normalizers))
            and all(step["type"] in _KEEP_ALL and step.get("behavior") != "Removed" for step in splitters)
            and all(step.get("replacement", _SPACE) == _SPACE for step in splitters)
            and not any(token["lstrip"] or token["rstrip"] for token in added)
            and not (byte_level and any(step["type"] in ("Replace", "Metaspace") for step in normalizers + splitters))
        ):
            return cls(np.zeros(256))
        vocabulary = model["vocab"]
        if byte_level:
            spelled = [bytes(_BYTE_OF.get(symbol, 0) for symbol in token) for token in vocabulary]
            known = [byte for symbol, byte in _BYTE_OF.items() if symbol in vocabulary]  # any other is dropped
        else:
            spelled = [token.replace(_SPACE, " ").encode() for token in vocabulary]
            falls_back = model.get("byte_fallback") and all(f"<0x{byte:02X}>" in vocabulary for byte in range(256))
            known = list(range(256)) if falls_back else []
        spelled += [
            (token["content"] if byte_level else token["content"].replace(_SPACE, " ")).encode() for token in added
        ]
        longest, shares = np.ones(256), np.zeros(256)
        lengths = np.array([len(token) for token in spelled], np.int64)
        np.maximum.at(longest, np.frombuffer(b"".join(spelled), np.uint8), np.repeat(lengths, lengths))
        shares[known] = 1 / longest[known]
        return cls(shares, "NFC" if any(step["type"] == "NFC" for step in normalizers) else None, not byte_level)

    def fewest_tokens(self, text: str) -> int:
        if self.composition:
            text = unicodedata.normalize(self.composition, text)
        data = np.frombuffer((text.replace(_SPACE, " ") if self.marks_spaces else text).encode(), np.uint8)
        return math.floor(np.bincount(data, minlength=256) @ self.shares)


def _steps(part: dict[str, Any] | None, key: str) -> Iterator[dict[str, Any]]:
    """Flatten a normalizer or a pre-tokenizer, which may be a sequence of others under `key`."""
    if part and part["type"] == "Sequence":
        for inner in part[key]:
            yield from _steps(inner, key)
    elif part:
        yield part


def _keeps_text(normalizer: dict[str, Any]) -> bool:
    if normalizer["type"] == "Replace":
        return (normalizer["pattern"], normalizer["content"]) == ({"String": " "}, _SPACE)
    return normalizer["type"] in ("NFC", "Prepend")
