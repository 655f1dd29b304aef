"""Writing one token shard. Executors do this, and encode only the documents that no earlier shard has."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.indexed import IndexedDatasetWriter
from lakemill.indexed.format import MASK
from lakemill.storage import Location
from lakemill.storage.artifacts import FittedTokenizer, Shard
from lakemill.storage.hashing import digest, file_digest
from lakemill_etl.curation.dataset import CuratedFile, CuratedSlice
from lakemill_etl.curation.rules import id_bytes
from lakemill_etl.tokenizing.conversations import encode_conversations
from lakemill_etl.tokenizing.earlier import (
    SUFFIXES,
    TEXT_IDS,
    EarlierShard,
    Encodings,
    WrittenShard,
    as_binary,
    bytes_digest,
    joined,
    parted,
)
from lakemill_etl.tokenizing.encoders import FastokensMismatch, encoder_for
from lakemill_etl.tokenizing.folder import TokenizerFiles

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
    earlier = [old for old in earlier if (old.mask is not None) == documents.is_chat]
    for old in earlier:
        if np.array_equal(old.keys, keys):
            return old.written
    name, lengths, mask = f"{documents.source}-{documents.split}", [], bytearray()
    doc_ids, text_ids = parted(keys)
    try:
        with task.folder.writing() as folder:
            with IndexedDatasetWriter(folder / name, dtype=task.dtype) as writer:
                for columns in filter(None, (_columns(task, each, held, earlier) for each in documents.file_groups())):
                    lengths.append(pc.binary_length(columns[0]).to_numpy() // task.dtype.itemsize)
                    writer.add_many(np.frombuffer(columns[0].buffers()[2], task.dtype, lengths[-1].sum()), lengths[-1])
                    mask += columns[1].buffers()[2][: lengths[-1].sum()] if documents.is_chat else b""
            files = [folder / f"{name}{suffix}" for suffix in SUFFIXES]
            files[2].write_bytes(doc_ids)
            for suffix, data in ((TEXT_IDS, text_ids), (MASK, mask)):
                if data:
                    (folder / f"{name}{suffix}").write_bytes(data)
            content_id = digest([file_digest(files[0]), file_digest(files[1])])
            sizes = [file.stat().st_size for file in files]
    except FastokensMismatch as difference:
        return difference
    shard = Shard(
        prefix=(task.folder / name).uri,
        source=documents.source,
        split=documents.split,
        documents=len(keys),
        tokens=int(np.concatenate(lengths).sum()),
        content_id=content_id,
        mask_id=bytes_digest(bytes(mask)) if mask else None,
    )
    refused = np.flatnonzero((np.concatenate(lengths) == 1) & documents.is_chat)
    return WrittenShard(
        shard=shard,
        id_range=documents.ids,
        sizes=sizes,
        documents_id=bytes_digest(doc_ids),
        texts_id=bytes_digest(text_ids) if text_ids else None,
        refused=len(refused),
        first_refused=parted(keys[refused[:1]])[0].hex() if len(refused) else None,
    )


def _columns(
    task: ShardTask, group: list[CuratedFile], held: dict[Location, np.ndarray], earlier: list[EarlierShard]
) -> list[pa.Array]:
    """Return the columns of `Encodings` for these files' documents, in order of doc_id. None without documents."""
    wanted = np.sort(np.concatenate([held[file] for file, _ in group]))
    if not len(wanted):
        return []
    pieces = [shard.between(wanted[0], wanted[-1]) for shard in earlier]
    known = np.concatenate([_keys(), *(piece.keys for piece in pieces)])
    for file, _ in group:
        if (new := ~np.isin(held[file], known)).any():
            rows = pa.concat_tables(task.documents.rows_of(file, "doc_id", "text"))
            texts = (rows["text"] if new.all() else rows["text"].filter(new)).to_pylist()
            pieces.append(Encodings(held[file][new], _encoded(task, texts)))
    keys = np.concatenate([piece.keys for piece in pieces])
    order = np.argsort(keys, kind="stable")
    chosen = order[np.searchsorted(keys[order], wanted)]
    return [pa.concat_arrays(parts).take(chosen) for parts in zip(*(piece.columns for piece in pieces), strict=True)]


def _encoded(task: ShardTask, texts: list[str]) -> list[pa.Array]:
    def as_column(ids: np.ndarray, offsets: np.ndarray) -> pa.Array:
        return as_binary(ids.astype(task.dtype), offsets * task.dtype.itemsize)

    if task.documents.is_chat:
        chats = encode_conversations(TokenizerFiles.read(task.tokenizer_file), texts, task.tokenizer.eod_id)
        return [as_column(chats.ids, chats.offsets), as_binary(chats.mask.view(np.uint8), chats.offsets)]
    encoder = encoder_for(task.tokenizer_file.read_bytes(), task.tokenizer.eod_id)
    if task.fast:
        encoder.check(texts)
    return [pa.concat_arrays([as_column(*encoder.encode(batch, fast=task.fast)) for batch in _batches(texts)])]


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
