"""Writing one token shard. Executors do this."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

from lakemill.artifacts import FittedTokenizer, Shard
from lakemill.hashing import digest, file_digest
from lakemill.indexed import IndexedDatasetWriter
from lakemill.storage import Location
from lakemill_etl.curation.dataset import Documents

SUFFIXES = (".bin", ".idx", ".ids")
_BATCH_CHARACTERS = 500_000  # an encoding takes some hundred bytes a token


@dataclass(frozen=True)
class ShardTask:
    documents: Documents
    tokenizer: FittedTokenizer
    tokenizer_file: Location
    folder: Location


def write_shard(task: ShardTask) -> tuple[Shard, list[int]]:
    """The shard, and the sizes of its files."""
    tokenizer, end = _load(task.tokenizer_file), task.tokenizer.eod_id
    dtype = np.uint16 if task.tokenizer.vocab_size <= 1 << 16 else np.int32
    name, documents, tokens = f"{task.documents.source}-{task.documents.split}", 0, 0
    with task.folder.writing() as folder:
        files = [folder / f"{name}{suffix}" for suffix in SUFFIXES]
        with IndexedDatasetWriter(folder / name, dtype=dtype) as writer, open(files[2], "wb") as sidecar:
            for rows in task.documents.read():
                sidecar.write(bytes.fromhex("".join(rows["doc_id"].to_pylist())))
                for texts in _batches(rows["text"].to_pylist()):
                    ids = encode(tokenizer, texts, end)
                    lengths = [len(document) for document in ids]
                    writer.add_many(np.fromiter(chain.from_iterable(ids), dtype, sum(lengths)), lengths)
                    documents, tokens = documents + len(ids), tokens + sum(lengths)
        content_id = digest([file_digest(files[0]), file_digest(files[1])])
        sizes = [file.stat().st_size for file in files]
    return Shard(
        prefix=(task.folder / name).uri,
        source=task.documents.source,
        split=task.documents.split,  # type: ignore[arg-type]
        documents=documents,
        tokens=tokens,
        content_id=content_id,
    ), sizes


def encode(tokenizer: Tokenizer, texts: list[str], end: int) -> list[list[int]]:
    """Each text's ids, with exactly one end token."""
    documents = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    for index, ids in enumerate(documents):
        if end in ids:  # some vocabularies hold the marker as an ordinary piece too, or use it for unknown text
            documents[index] = ids = _without_end(tokenizer, ids, end)
        ids.append(end)
    return documents


def _without_end(tokenizer: Tokenizer, ids: list[int], end: int) -> list[int]:
    marker = tokenizer.id_to_token(end)
    spelled = [token for character in marker for token in tokenizer.encode(character, add_special_tokens=False).ids]
    spelled = [token for token in spelled if token != end]
    return [token for found in ids for token in (spelled if found == end else [found])]


@lru_cache(maxsize=1)
def _load(file: Location) -> Tokenizer:
    tokenizer = Tokenizer.from_buffer(file.read_bytes())
    tokenizer.encode_special_tokens = True  # a marker inside a document is only text
    return tokenizer


def _batches(texts: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text)
        if size >= _BATCH_CHARACTERS or stop == len(texts):
            yield texts[start:stop]
            start, size = stop, 0
