"""Sources that are already Megatron or fairseq shards. They skip curation, so they are checked and split here."""

import hashlib
import logging
from dataclasses import dataclass

import numpy as np

from lakemill.errors import LakemillError, UsageError
from lakemill.indexed import IndexedDataset
from lakemill.indexed.samples import StoredShard
from lakemill.progress import progress
from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill_training.data.content import shard_id

log = logging.getLogger(__name__)

_DOCUMENTS_A_GROUP = 1000


@dataclass(frozen=True)
class HeldOutSplit:
    doc_ids: np.ndarray  # [documents], 16 bytes each
    train: np.ndarray  # document numbers
    held_out: np.ndarray


def pin_shard(home: Home, source: str, prefix: str) -> str:
    """Check a source's files, and return their content id."""
    return shard_id(home, prefix, lambda: _check(home, source, prefix))


def _check(home: Home, source: str, prefix: str) -> None:
    try:
        shard = StoredShard(prefix, home.locate)
    except LakemillError as error:
        raise UsageError(f'Source "{source}": {error}') from None
    if shard.dtype.kind not in "iu":
        raise UsageError(f'Source "{source}": {prefix} holds {shard.dtype} values. Give it a shard of token ids.')
    if np.count_nonzero(shard.documents[1]) < 2:
        raise UsageError(
            f'Source "{source}": {prefix} has fewer than 2 documents, and one must be held out. Give it more.'
        )


def draws_of(doc_ids: bytes | bytearray) -> np.ndarray:
    """Turn each 16-byte id into a number from 0 to 1, which decides its side of the split."""
    return np.frombuffer(doc_ids, ">u8")[::2] / 2.0**64


def split(shard: IndexedDataset, source: str, vocab: int, fraction: float, highest_draw: float = 1.0) -> HeldOutSplit:
    """Hold documents out by a hash of their tokens, so copies stay together and a growing shard keeps its split.

    If no draw is below `fraction`, the lowest is held out, unless it is above `highest_draw`.
    """
    starts, lengths = shard.documents
    ids = bytearray()
    with progress(f"Checking {source}", len(starts)) as report:
        for number, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            tokens = shard.read(start, length).astype("<i8", copy=False)
            if length and tokens.view("<u8").max() >= vocab:  # a negative id reads as a huge one
                raise UsageError(
                    f'Source "{source}": document {number} of {shard.prefix} has the token id '
                    f"{tokens[tokens.view('<u8').argmax()]}, but the tokenizer has only {vocab:,} ids. "
                    "Set tokenizer.from to the tokenizer that made these files."
                )
            ids += hashlib.sha256(tokens.data).digest()[:16]
            if number % _DOCUMENTS_A_GROUP == 0:
                report(number)
    draws = draws_of(ids)
    held = (draws < fraction) & (lengths > 0)
    if not held.any():
        held = (draws == draws[lengths > 0].min()) & (draws <= highest_draw)
    if not held.any():
        log.warning(
            'Source "%s" has no held-out document: those that it had are gone, and an earlier model may have trained '
            "on any other. Add documents, or set retrain.mode to scratch for one run.",
            source,
        )
    return HeldOutSplit(np.frombuffer(ids, "V16"), np.flatnonzero(~held), np.flatnonzero(held))


def write_held_out(
    shard: IndexedDataset, source: str, parts: HeldOutSplit, tokenizer: Location, folder: Location
) -> str:
    """Write the held-out documents as text, in the Parquet form that evaluation reads. Returns the file's URI."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from tokenizers import Tokenizer

    decoder = Tokenizer.from_str(tokenizer.read_bytes().decode())
    starts, lengths = shard.documents
    _, firsts = np.unique(parts.doc_ids[parts.held_out], return_index=True)
    numbers = parts.held_out[firsts]
    schema = pa.schema([(name, pa.string()) for name in ("doc_id", "source", "text")])
    with folder.writing() as local, pq.ParquetWriter(local / f"{source}.parquet", schema) as writer:
        for first in range(0, len(numbers), _DOCUMENTS_A_GROUP):
            group = numbers[first : first + _DOCUMENTS_A_GROUP]
            texts = decoder.decode_batch([shard.read(starts[n], lengths[n]).tolist() for n in group])
            rows = [
                {"doc_id": parts.doc_ids[number].tobytes().hex(), "source": source, "text": text}
                for number, text in zip(group, texts, strict=True)
                if text
            ]
            writer.write_table(pa.Table.from_pylist(rows, schema))
    return (folder / f"{source}.parquet").uri
