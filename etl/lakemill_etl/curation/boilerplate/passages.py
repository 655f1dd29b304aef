"""From the lines of a file's documents to the passages that could be boilerplate, and on to cuts. No text is read."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill_etl.curation.annotators.annotator import Annotator, Batch, Columns
from lakemill_etl.curation.cuts import cuts_of

# A line's flags. It may go by itself if it is long, with the whole block that it lies in, or among other short lines.
ALONE, WITH_BLOCK, IN_MENU, BEGINS_BLOCK = 1, 2, 4, 8

_MENU_LINES, _MENU_SHARE = 4, 2 / 3  # so many short lines in a row are a passage, at this share of the least width
_OWN_BYTES = 16  # a document with less in lines of its own is only a copy of others


class LineHashes(Annotator):
    def annotate(self, batch: Batch) -> Columns:
        from lakemill_etl.curation.boilerplate.describing import describe

        return {"lines": describe(batch.texts)}


@dataclass(frozen=True)
class Passages:
    """Runs of lines, each from the line `first` up to the line `stop`. They may overlap."""

    hashes: np.ndarray
    first: np.ndarray
    stop: np.ndarray

    def where(self, chosen: np.ndarray) -> "Passages":
        return Passages(self.hashes[chosen], self.first[chosen], self.stop[chosen])


@dataclass(frozen=True)
class FileLines:
    """The lines of all of a file's documents, back to back."""

    count: int  # of documents
    documents: np.ndarray
    hashes: np.ndarray
    starts: np.ndarray  # within the document, in bytes
    ends: np.ndarray
    widths: np.ndarray
    flags: np.ndarray

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> Self:
        lists = column.combine_chunks()
        fields = (field.to_numpy() for field in lists.flatten().flatten())
        return cls(len(lists), pc.list_parent_indices(lists).to_numpy(), *fields)

    def passages(self, min_width: int) -> Passages:
        """List the long lines, the blocks (such as paragraphs) and the menus."""
        widths, is_long = _running(self.widths), self.widths >= min_width
        alone = np.flatnonzero(self._flagged(ALONE) & is_long)

        blocks = np.flatnonzero(self._flagged(BEGINS_BLOCK))
        block_ends = np.append(blocks[1:], len(self.flags))[: len(blocks)]
        fixed = _running(~self._flagged(WITH_BLOCK))
        whole = (fixed[block_ends] == fixed[blocks]) & (widths[block_ends] - widths[blocks] >= min_width)
        whole &= (block_ends - blocks > 1) | ~self._flagged(ALONE)[blocks]

        short = _running(self._flagged(IN_MENU) & ~is_long)
        menus = np.flatnonzero(short[_MENU_LINES:] - short[:-_MENU_LINES] == _MENU_LINES)
        menus = menus[self.documents[menus] == self.documents[menus + _MENU_LINES - 1]]
        menus = menus[widths[menus + _MENU_LINES] - widths[menus] >= min_width * _MENU_SHARE]

        first = np.concatenate([alone, blocks[whole], menus])
        return self._runs(first, np.concatenate([alone + 1, block_ends[whole], menus + _MENU_LINES]))

    def candidates(self, min_width: int, common: np.ndarray) -> Passages:
        """List the passages that consist of `common` lines, in the documents that also have text of their own.

        Otherwise the copies of an article, each inside another site's menus, would make the article boilerplate.
        """
        is_common = among(self.hashes, common)
        own = np.bincount(self.documents, (self.ends - self.starts) * ~is_common, self.count)
        found, rare = self.passages(min_width), _running(~is_common)
        return found.where((rare[found.stop] == rare[found.first]) & (own[self.documents[found.first]] >= _OWN_BYTES))

    def cuts(self, min_width: int, boilerplate: np.ndarray) -> pa.Array:
        """Cut each document's passages that have these hashes, joining those that touch."""
        found, lines = self.passages(min_width), len(self.flags)
        found = found.where(among(found.hashes, boilerplate))
        depth = np.cumsum(np.bincount(found.first, minlength=lines + 1) - np.bincount(found.stop, minlength=lines + 1))
        gone = np.flatnonzero(depth[:-1])
        begins = (np.diff(gone, prepend=-2) > 1) | (np.diff(self.documents[gone], prepend=-1) != 0)
        runs = self._runs(gone[begins], gone[np.roll(begins, -1)] + 1)
        places = self.starts[runs.first], self.ends[runs.stop - 1]
        return cuts_of(self.count, self.documents[runs.first], *places, runs.hashes | np.uint64(1))

    def _runs(self, first: np.ndarray, stop: np.ndarray) -> Passages:
        sums = _running(self.hashes, np.uint64)
        return Passages(sums[stop] - sums[first], first, stop)

    def _flagged(self, flag: int) -> np.ndarray:
        return self.flags & flag != 0


def among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each hash is known. A table of low bits rules most out, several times faster than `isin`."""
    sieve = np.zeros(1 << min(len(known).bit_length() + 5, 24), bool)
    sieve[known.view(np.int64) & (len(sieve) - 1)] = True
    found = sieve[hashes.view(np.int64) & (len(sieve) - 1)]
    found[found] = pc.is_in(hashes[found], pa.array(known)).to_numpy(zero_copy_only=False)
    return found


def _running(values: np.ndarray, dtype: type = np.int64) -> np.ndarray:
    """Sum the values before each place: [values + 1]."""
    return np.concatenate([np.zeros(1, dtype), np.cumsum(values, dtype=dtype)])
