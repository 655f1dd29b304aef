"""Computing each document's facts: its size, the filters' verdict and its MinHash bands.

They are all that curation learns from the text and its metadata. They are cached for each file of `raw`, so text is
examined once.
"""

import hashlib
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakemill.config.curation import Curate
from lakemill.errors import LakemillError
from lakemill.storage import Location
from lakemill.storage.hashing import digest
from lakemill_etl.curation.annotators.custom import CustomFilter
from lakemill_etl.curation.rules import BANDS, id_bytes
from lakemill_etl.tables.parts import read_part

if TYPE_CHECKING:
    from lakemill_etl.curation.annotators.overlap import Overlap

VERSION = 1  # raised whenever a rule or a hash changes
_BANDS = pa.binary(8 * BANDS)
_EXAMINED_IDS = b"examined-ids"
_SHAPING = {"filters", "gopher", "languages", "decontaminate_words"}  # the keys of `curate` that change the facts


@dataclass(frozen=True)
class Examiner:
    """Computes the facts of texts under one pipeline's settings."""

    settings: Curate
    custom: tuple[CustomFilter, ...] = ()
    overlap: "Overlap | None" = None
    evaluation_id: str = ""  # a hash of the evaluation text that `overlap` was made from

    @property
    def needs_minhash(self) -> bool:
        return self.settings.dedup == "near"

    @property
    def content_id(self) -> str:
        settings = {key: value for key, value in self.settings.hashed().items() if key in _SHAPING}
        code = [VERSION, unicodedata.unidata_version, [custom.version for custom in self.custom]]
        return digest([code, settings, self.needs_minhash, self.evaluation_id])

    def examine(self, texts: pa.ChunkedArray | pa.Array, metadata: pa.ChunkedArray | None = None) -> pa.Table:
        """Give each text its `size` in bytes, its `verdict` (the first rule that drops it) and any MinHash `bands`."""
        verdicts, keys = (
            np.full(len(texts), None, object),
            np.zeros((len(texts) * self.needs_minhash, BANDS), np.uint64),
        )
        if self.needs_minhash or self.overlap or self.settings.filters != "none":
            self._measure(texts, verdicts, keys)
        if self.settings.languages or self.custom:
            self._ask(texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts, metadata, verdicts)
        facts = {"size": pc.binary_length(texts).cast(pa.int64()), "verdict": pa.array(verdicts, pa.string())}
        if self.needs_minhash:
            facts["bands"] = pa.Array.from_buffers(_BANDS, len(texts), [None, pa.py_buffer(keys)])
        return pa.table(facts)

    def _measure(self, texts: pa.ChunkedArray | pa.Array, verdicts: np.ndarray, keys: np.ndarray) -> None:
        # These import numba, which takes a second to load.
        from lakemill_etl.curation.annotators import gopher, junk
        from lakemill_etl.curation.dedup import minhash
        from lakemill_etl.curation.text import characters

        start = 0
        for batch in map(characters.Texts.of, characters.in_batches(texts)):
            rows, failures = slice(start, start := start + len(batch)), {}
            if self.needs_minhash or self.settings.filters == "default":
                shingles = minhash.shingles(batch)
            if self.settings.filters == "default":
                failures = junk.failures(batch, shingles)
            elif self.settings.filters == "gopher":
                failures = gopher.failures(batch, self.settings.gopher)
            if self.overlap:
                failures["contaminated"] = self.overlap.found_in(batch)
            for reason, failed in reversed(failures.items()):
                verdicts[rows][failed] = reason
            if self.needs_minhash:
                keys[rows] = minhash.band_keys(shingles)

    def _ask(self, texts: pa.Array, metadata: pa.ChunkedArray | None, verdicts: np.ndarray) -> None:
        """Run the language filter and users' filters. They are slow, so each sees only what is not yet dropped."""
        filters: list[tuple[str, Callable[..., np.ndarray]]] = [
            (f"custom_{custom.name}", custom.drops) for custom in self.custom
        ]
        if codes := self.settings.languages:
            from lakemill_etl.curation.annotators.languages import in_other_language

            filters.insert(0, ("language", lambda texts, _: in_other_language(texts, codes)))
        for reason, drops in filters:
            left = np.flatnonzero(~verdicts.astype(bool) & (pc.binary_length(texts).fill_null(0).to_numpy() > 0))
            if len(left):
                verdicts[left[drops(texts.take(left), None if metadata is None else metadata.take(left))]] = reason


def facts_of(examiner: Examiner, file: Location, doc_ids: pa.ChunkedArray, cached: Location) -> pa.Table:
    """Read the facts of a file's rows from the cache, or compute them. A lost or damaged cache costs only time."""
    ids = hashlib.sha256(id_bytes(doc_ids)).hexdigest().encode()
    with suppress(OSError, LakemillError, pa.ArrowException):
        stored = pq.ParquetFile(pa.BufferReader(cached.read_bytes()), pre_buffer=False, page_checksum_verification=True)
        if (stored.schema_arrow.metadata or {}).get(_EXAMINED_IDS) == ids:
            return stored.read(use_threads=False)
    columns = ["text", "metadata"] if any(custom.reads_metadata for custom in examiner.custom) else ["text"]
    facts = pa.concat_tables(examiner.examine(*rows.select(columns).columns) for rows in read_part(file, columns))
    sink, labelled = pa.BufferOutputStream(), facts.replace_schema_metadata({_EXAMINED_IDS: ids})
    pq.write_table(labelled, sink, use_dictionary=["verdict"], write_statistics=False, write_page_checksum=True)
    with suppress(FileNotFoundError):
        cached.write_bytes(sink.getvalue().to_pybytes())
    return facts


def stored_band_keys(facts: pa.Table) -> np.ndarray:
    """View the `bands` column as MinHash band keys: [rows, BANDS]."""
    bands = facts["bands"].combine_chunks()
    return np.frombuffer(bands.buffers()[1], "<u8", len(bands) * BANDS, 8 * BANDS * bands.offset).reshape(-1, BANDS)
