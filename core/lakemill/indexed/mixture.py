"""Which stream each sample comes from. Stored plans are replayed through this, so its results must never change."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise


class Mixture:
    """Deals samples to streams as evenly as their weights allow, and answers for any sample without the ones before.

    The first stream takes its share of all samples, the second its share of those that are left, and so on.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(weight) for weight in weights]
        self._shares = [(weight / (sum(exact[i:]) or 1)).as_integer_ratio() for i, weight in enumerate(exact)]

    def _taken(self, stream: int, offered: int) -> int:
        numerator, denominator = self._shares[stream]
        return (2 * offered * numerator + denominator) // (2 * denominator)

    def draw(self, sample: int) -> tuple[int, int]:
        """The stream of a sample, and how many samples that stream gave before."""
        stream = 0
        while (before := self._taken(stream, sample)) == self._taken(stream, sample + 1):
            stream, sample = stream + 1, sample - before
        return stream, before

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` samples each stream gives."""
        counts: list[int] = []
        for stream in range(len(self._shares)):
            counts.append(self._taken(stream, samples - sum(counts)))
        return counts


class PhasedMixture:
    """Mixtures that follow one another, each given as its first sample and its weights. The first begins at 0.

    A stream goes on in each phase from where it stopped, so no sample comes again before its stream's next epoch.
    """

    def __init__(self, phases: Sequence[tuple[int, Sequence[float]]]) -> None:
        self._firsts = [first for first, _ in phases]
        self._mixtures = [Mixture(weights) for _, weights in phases]
        self._before = [[0] * len(phases[0][1])]  # what each stream gave before each phase
        for mixture, (first, stop) in zip(self._mixtures, pairwise(self._firsts), strict=False):
            self._before.append([a + b for a, b in zip(self._before[-1], mixture.counts(stop - first), strict=True)])

    def draw(self, sample: int) -> tuple[int, int]:
        phase = bisect_right(self._firsts, sample) - 1
        stream, draw = self._mixtures[phase].draw(sample - self._firsts[phase])
        return stream, self._before[phase][stream] + draw

    def counts(self, samples: int) -> list[int]:
        phase = bisect_right(self._firsts, samples) - 1
        within = self._mixtures[phase].counts(samples - self._firsts[phase])
        return [a + b for a, b in zip(self._before[phase], within, strict=True)]
