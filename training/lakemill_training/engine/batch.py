"""One rank's samples of a step, with which targets count and where documents begin."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from lakemill.indexed.samples import PADDING, Rows

Masking = Literal["none", "conversations", "all"]  # which documents attention and positions stay within


@dataclass(frozen=True)
class Batch:
    """Each array is [samples, seq_len]. Where every target counts and nothing is masked, plain ids serve as well."""

    inputs: np.ndarray  # PADDING where there is no token
    targets: np.ndarray  # PADDING where the loss counts none
    positions: np.ndarray | None = None  # within the document. Attention reaches back to the last 0

    @classmethod
    def of_ids(cls, ids: np.ndarray) -> Self:
        return cls(ids[:, :-1], ids[:, 1:])

    @classmethod
    def of_rows(cls, rows: Rows, masking: Masking, opener: int | None = None) -> Self:
        """A masked document's first token is no target, unless the document before ends with `opener`.

        That token then counts as the later document's first, as it does when a model is scored or given no prompt.
        """
        inputs, counted = rows.ids[:, :-1], rows.counted[:, 1:]
        if masking == "none":
            return cls(inputs, np.where(counted, rows.ids[:, 1:], PADDING))
        crossing = rows.begins[:, 1:] & (rows.packed[:, None] | (masking == "all"))  # from an input to its target
        begins = crossing & ~rows.packed[:, None] & (inputs == opener)
        crossing &= ~begins
        begins[:, 1:] |= crossing[:, :-1]
        columns = np.arange(inputs.shape[1])
        positions = columns - np.maximum.accumulate(columns * begins, axis=1)
        return cls(inputs, np.where(counted & ~crossing, rows.ids[:, 1:], PADDING), positions)
