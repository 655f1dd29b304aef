"""Writing one token shard. Executors do this, and encode only the documents that no earlier shard has."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.indexed import IndexedDatasetWriter
from lakemill.storage import Location
from lakemill.storage.artifacts import FittedTokenizer, Shard
from lakemill.storage.hashing import digest, file_digest
from lakemill_etl.curation.dataset import CuratedFile, CuratedSlice
from lakemill_etl.curation.rules import id_bytes
from lakemill_etl.tokenizing.earlier import (
    SUFFIXES,
    TEXT_IDS,
    EarlierShard,
    WrittenShard,
    as_binary,
    bytes_digest,
    joined,
    parted,
)
from lakemill_etl.tokenizing.encoders import FastokensMismatch, encoder_for

_BATCH_CHARACTERS = 500_000  # an encoding by tokenizers takes some hundred bytes a token


@dataclass(frozen=True)
class ShardTask:
    documents: CuratedSlice
    tokenizer: FittedTokenizer
    tokenizer_file: Location
    folder: Location
    fast: bool
    earlier: list[tuple[WrittenShard, list[Location]]]  # shards that may hold some of the documents, with their files

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.tokenizer.vocab_size <= 1 << 16 else np.int32)


def write_shard(task: ShardTask) -> WrittenShard | FastokensMismatch | None:
    """Write a shard, or reuse an equal one. Returns None without documents, and the mismatch if fastokens differs."""
    documents = task.documents
    held = {file: _keys(*documents.rows_of(file, "doc_id", "text_id")) for file, _ in documents.files}
    keys = np.sort(np.concatenate([_keys(), *held.values()]))
    if not len(keys):
        return None
    earlier = [old for written, files in task.earlier if (old := EarlierShard.open(written, files))]
    for old in earlier:
        if np.array_equal(old.keys, keys):
            return old.written
    name, tokens = f"{documents.source}-{documents.split}", 0
    doc_ids, text_ids = parted(keys)
    try:
        with task.folder.writing() as folder:
            with IndexedDatasetWriter(folder / name, dtype=task.dtype) as writer:
                for group in documents.file_groups():
                    ids, lengths = _tokens_of(task, group, held, earlier)
                    writer.add_many(ids, lengths)
                    tokens += len(ids)
            files = [folder / f"{name}{suffix}" for suffix in SUFFIXES]
            files[2].write_bytes(doc_ids)
            if text_ids:
                (folder / f"{name}{TEXT_IDS}").write_bytes(text_ids)
            content_id = digest([file_digest(files[0]), file_digest(files[1])])
            sizes = [file.stat().st_size for file in files]
    except FastokensMismatch as difference:
        return difference
    shard = Shard(
        prefix=(task.folder / name).uri,
        source=documents.source,
        split=documents.split,
        documents=len(keys),
        tokens=tokens,
        content_id=content_id,
    )
    return WrittenShard(
        shard=shard,
        id_range=documents.ids,
        sizes=sizes,
        documents_id=bytes_digest(doc_ids),
        texts_id=bytes_digest(text_ids) if text_ids else None,
    )


def _tokens_of(
    task: ShardTask, group: list[CuratedFile], held: dict[Location, np.ndarray], earlier: list[EarlierShard]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens of these files' documents in order of doc_id, and each document's length."""
    wanted = np.sort(np.concatenate([held[file] for file, _ in group]))
    if not len(wanted):
        return np.zeros(0, task.dtype), np.zeros(0, np.int64)
    pieces = [shard.between(wanted[0], wanted[-1]) for shard in earlier]
    known = np.concatenate([_keys(), *(keys for keys, _ in pieces)])
    for file, _ in group:
        if (new := ~np.isin(held[file], known)).any():
            rows = pa.concat_tables(task.documents.rows_of(file, "doc_id", "text"))
            texts = (rows["text"] if new.all() else rows["text"].filter(new)).to_pylist()
            pieces.append((held[file][new], _encoded(task, texts)))
    keys = np.concatenate([keys for keys, _ in pieces])
    order = np.argsort(keys, kind="stable")
    tokens = pa.concat_arrays([tokens for _, tokens in pieces]).take(order[np.searchsorted(keys[order], wanted)])
    lengths = pc.binary_length(tokens).to_numpy() // task.dtype.itemsize
    return np.frombuffer(tokens.buffers()[2], task.dtype, lengths.sum()), lengths


def _encoded(task: ShardTask, texts: list[str]) -> pa.Array:
    encoder = encoder_for(task.tokenizer_file.read_bytes(), task.tokenizer.eod_id)
    if task.fast:
        encoder.check(texts)
    batches = (encoder.encode(batch, fast=task.fast) for batch in _batches(texts))
    return pa.concat_arrays([as_binary(ids.astype(task.dtype), ends * task.dtype.itemsize) for ids, ends in batches])


def _keys(*tables: pa.Table) -> np.ndarray:
    ids = (b"".join(id_bytes(rows[name].fill_null("0" * 32)) for rows in tables) for name in ("doc_id", "text_id"))
    return joined(*ids)


def _batches(texts: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text)
        if size >= _BATCH_CHARACTERS or stop == len(texts):
            yield texts[start:stop]
            start, size = stop, 0
