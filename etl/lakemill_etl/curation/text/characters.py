"""Text as code points, and a table of what each one is."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# An entry of the table holds the character without case or width in its low bits, and these flags above them.
FOLDED = (1 << 21) - 1
SPACE, BREAK, LETTER, DIGIT, MARK, IDEOGRAPH, SYLLABLE, GARBAGE, VARIANT = (1 << bit for bit in range(21, 30))
WORDLIKE = LETTER | DIGIT | MARK
LAST = 0x33480  # stands for every code point from here on

_STRETCH_GAP = 32
_NAMED = 0x20000  # beyond it there are only ideographs
_BATCH_BYTES = 1 << 18  # so that a batch's arrays stay in the processor's cache
# Scripts that put no spaces between words: Han; then Thai, Lao, Tibetan, Myanmar, Khmer, Tai, kana and Yi.
_IDEOGRAPHS = [(0x3005, 0x3008), (0x3400, 0xA000), (0xF900, 0xFB00), (_NAMED, LAST)]
_SYLLABLES = [(0xE00, 0x10A0), (0x1780, 0x1800), (0x1950, 0x1AB0), (0x3040, 0x3130), (0xA000, 0xA490), (0xFF66, 0xFFA0)]


@dataclass(frozen=True)
class Texts:
    """A batch of documents as one array of code points, back to back."""

    points: np.ndarray  # uint32
    offsets: np.ndarray  # [documents + 1]

    @classmethod
    def of(cls, texts: pa.Array) -> Self:
        texts = texts.cast(pa.large_string()).fill_null("")
        bounds = np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, 8 * texts.offset)
        joined = str(memoryview(texts.buffers()[2] or b"")[bounds[0] : bounds[-1]], "utf-8")
        if not joined.isascii():
            bounds = np.concatenate([[0], np.cumsum(pc.utf8_length(texts).to_numpy())])
        return cls(np.frombuffer(joined.encode("utf-32-le"), np.uint32), bounds - bounds[0])

    def normalized(self) -> "Texts":
        """Bring words into one Unicode form, NFKC. Most documents have no character that could change."""
        beyond_ascii = np.flatnonzero(self.points > 0x7F)
        variants = beyond_ascii[character_table()[np.minimum(self.points[beyond_ascii], LAST)] & VARIANT != 0]
        if not len(variants):
            return self
        # Normalizing is slow, so only the stretches around those characters go through it.
        documents = np.searchsorted(self.offsets, variants, side="right") - 1
        begins = (np.diff(variants, prepend=0) > _STRETCH_GAP) | (np.diff(documents, prepend=-1) != 0)
        starts = np.maximum(variants[begins] - 1, self.offsets[documents[begins]])  # a mark joins the one before it
        ends = variants[np.roll(begins, -1)] + 1
        pieces: list[bytes | memoryview] = []
        done, growth = 0, np.zeros_like(self.offsets)
        for start, end, document in zip(starts.tolist(), ends.tolist(), documents[begins].tolist(), strict=True):
            normal = unicodedata.normalize("NFKC", str(self.points[start:end].data, "utf-32-le"))
            pieces += [self.points[done:start].data, normal.encode("utf-32-le")]
            growth[document + 1] += len(normal) - (end - start)
            done = end
        pieces.append(self.points[done:].data)
        points = np.frombuffer(b"".join(pieces), np.uint32)
        return Texts(points, self.offsets + np.cumsum(growth))

    def __len__(self) -> int:
        return len(self.offsets) - 1


def in_batches(texts: pa.Array | pa.ChunkedArray) -> Iterator[pa.Array]:
    for chunk in texts.chunks if isinstance(texts, pa.ChunkedArray) else [texts]:
        if len(chunk):
            batch = np.cumsum(pc.binary_length(chunk).fill_null(0).to_numpy(), dtype=np.int64) // _BATCH_BYTES
            for start, stop in pairwise([0, *(np.flatnonzero(np.diff(batch)) + 1), len(chunk)]):
                yield chunk[start:stop]


@cache
def character_table() -> np.ndarray:
    characters = [chr(point) for point in range(_NAMED)]
    category = np.array([unicodedata.category(character) for character in characters])
    family = category.astype("U1")
    table = np.arange(LAST + 1, dtype=np.uint32)
    named = table[:_NAMED]
    for point in np.flatnonzero(((family == "L") & (category != "Lo")) | (category == "Nd")):
        named[point] = ord(unicodedata.normalize("NFKC", characters[point]).upper().lower()[0])
    named[[ord("ß"), ord("ẞ")]] = ord("ß")  # the only common letter that folds to two
    named[ord("ς")] = ord("σ")
    named[family == "L"] |= LETTER
    named[family == "N"] |= DIGIT
    named[family == "M"] |= MARK
    table[_NAMED:LAST] |= LETTER
    # Marks and Hangul's letters may join the character before them. Spaces and an ellipsis change no word.
    unusual = [point for point, each in enumerate(characters) if not unicodedata.is_normalized("NFKC", each)]
    named[[point for point in unusual if not characters[point].isspace() and characters[point] != "…"]] |= VARIANT
    named[family == "M"] |= VARIANT
    named[0x1160:0x1200] |= VARIANT
    table[0x2F800:0x2FA20] |= VARIANT
    spaces = [point for point in range(0x3001) if characters[point].isspace()]
    named[np.setdiff1d(np.flatnonzero(np.isin(category, ["Cc", "Co"])), spaces)] |= GARBAGE
    named[0xFFFD] |= GARBAGE
    named[spaces] |= SPACE
    named[[point for point in spaces if len(f"a{characters[point]}b".splitlines()) == 2]] |= BREAK
    for flag, ranges in ((IDEOGRAPH, _IDEOGRAPHS), (SYLLABLE, _SYLLABLES)):
        for low, high in ranges:
            table[low:high] |= np.uint32(flag)
    return table
