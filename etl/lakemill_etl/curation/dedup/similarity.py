"""Asking, without Spark, which texts curation would take for near-duplicates."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from lakemill_etl.curation.dedup import minhash
from lakemill_etl.curation.rules import BANDS
from lakemill_etl.curation.text.characters import Texts, in_batches
from lakemill_etl.curation.text.ngrams import Words

Strings: TypeAlias = Sequence[str] | pa.Array | pa.ChunkedArray


def near_duplicates_of(texts: Strings, batch: Strings) -> np.ndarray:
    """Whether each text of `batch` shares a MinHash band with one of `texts`."""
    keys = band_keys(batch)
    return (np.isin(keys, band_keys(texts)) & (keys != 0)).any(axis=1)


def band_keys(texts: Strings) -> np.ndarray:
    if not isinstance(texts, pa.Array | pa.ChunkedArray):
        texts = pa.array(texts, pa.large_string())
    batches = (Texts.of(batch).normalized() for batch in in_batches(texts))
    keys = [minhash.band_keys(batch, minhash.shingles(Words(batch))) for batch in batches]
    return np.concatenate([np.zeros((0, BANDS), np.uint64), *keys])
