"""Finding documents that share a word n-gram with evaluation text."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from lakemill_etl.curation.text.characters import Texts, in_batches
from lakemill_etl.curation.text.ngrams import WORD, Words

SHORTEST_ITEM = 8  # words: anything shorter would match innocent text


@dataclass(frozen=True)
class Overlap:
    ngrams: dict[int, np.ndarray]  # sorted hashes, by the n-grams' weight

    @classmethod
    def of(cls, items: list[str], n: int) -> Self:
        """Hash the word n-grams of evaluation items. An item of fewer than n words is one n-gram."""
        found = defaultdict(list)
        for batch in in_batches(pa.array(items, pa.large_string())):
            for words in _readings(Texts.of(batch).normalized()):
                lengths = np.minimum(words.weights() // WORD, n)
                for length in np.unique(lengths[lengths >= min(n, SHORTEST_ITEM)]).tolist():
                    hashes = words.ngrams(length * WORD)
                    found[length * WORD].append(hashes.values[np.repeat(lengths == length, np.diff(hashes.offsets))])
        return cls({weight: np.unique(np.concatenate(parts)) for weight, parts in found.items()})

    def found_in(self, texts: Texts) -> np.ndarray:
        """Mark the texts, which are normalized, that share an n-gram with an item."""
        found, sieve = np.zeros(len(texts), bool), self._sieve
        for words in _readings(texts):
            for weight, known in self.ngrams.items():
                hashes = words.ngrams(weight)
                maybe = np.flatnonzero(sieve[hashes.values.view(np.int64) & (len(sieve) - 1)])
                values = hashes.values[maybe]
                hits = maybe[known[np.searchsorted(known, values) % len(known)] == values]
                found[np.searchsorted(hashes.offsets, hits, side="right") - 1] = True
        return found

    @cached_property
    def _sieve(self) -> np.ndarray:
        """A table of whether any known hash has these low bits. It spares most of the binary searches."""
        known = np.concatenate([np.zeros(0, np.uint64), *self.ngrams.values()])
        sieve = np.zeros(1 << min(len(known).bit_length() + 4, 27), bool)
        sieve[known.view(np.int64) & (len(sieve) - 1)] = True
        return sieve


def _readings(texts: Texts) -> Iterator[Words]:
    """Split texts into words twice, since a copy may have lost its punctuation or had it turned to spaces."""
    # An ideograph or a kana says less than a word does, so it weighs less than WORD.
    return (Words(texts, ideograph=3, syllable=2, join=join) for join in (False, True))
