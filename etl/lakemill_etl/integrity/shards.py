"""Token shards against their results. A model's lost sidecars are made again from the snapshot that it read."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np

from lakemill.indexed.doc_ids import DOC_ID, read_doc_ids
from lakemill.indexed.format import MASK, index_bytes
from lakemill.pipeline.results import StoredResults
from lakemill.registry.model_records import ModelRecord, all_model_records, record_file, records_in_use
from lakemill.storage.artifacts import Shard, Tokenized
from lakemill.storage.hashing import digest, stream_digest
from lakemill.storage.home import Home
from lakemill.storage.problems import Depth, Flaw, Problem, Repairs, Survey, copy_file
from lakemill.storage.records import DamagedFile
from lakemill_etl.curation.dataset import ALL_IDS, CuratedSlice
from lakemill_etl.tables.store import Tables
from lakemill_etl.tokenizing.earlier import SUFFIXES, WrittenShard
from lakemill_etl.tokenizing.shards import ShardTask, write_shard

_FREED = (".bin", MASK)  # by `gc`, since lineage does without them


def problems(stored: StoredResults, survey: Survey) -> Iterator[Problem]:
    """A published result needs its tokens. An older model needs only the sidecars, and `gc` may have freed the rest."""
    published = _by_shard(manifest.outcome.read(Tokenized) for _, manifest in stored.manifests())
    of_models = _by_shard(record.tokenized for record in records_in_use(stored.home))
    for shard, result in (of_models | published).items():
        for suffix, flaw in _flaws(survey, shard, result, needs_tokens=shard in published).items():
            outlook = "tokenizes its documents again, or leaves that to the next run"
            mend = partial(_mend, stored, shard, suffix)
            yield Problem.of(f"{shard.prefix}{suffix}, of a token shard, is {flaw}.", flaw, outlook, mend)


def _by_shard(results: Iterable[Tokenized]) -> dict[Shard, Tokenized]:
    return {shard: result for result in results for shard in result.shards}


def _flaws(survey: Survey, shard: Shard, result: Tokenized, *, needs_tokens: bool) -> dict[str, Flaw]:
    token_bytes = 2 if result.vocab_size <= 1 << 16 else 4
    sizes = (shard.tokens * token_bytes, index_bytes(shard.documents), shard.documents * DOC_ID.itemsize)
    found = {suffix: survey.flaw(shard.prefix + suffix, size) for suffix, size in zip(SUFFIXES, sizes, strict=True)}
    if shard.mask_id:
        found[MASK] = survey.flaw(shard.prefix + MASK, shard.tokens)
    flaws = {
        suffix: flaw
        for suffix, flaw in found.items()
        if flaw and (needs_tokens or suffix not in _FREED or flaw != "missing")
    }
    if not flaws and needs_tokens and survey.depth == Depth.DEEP:  # an erasure changes the tokens of the others
        files = [survey.home.locate(shard.prefix + suffix) for suffix in SUFFIXES]
        doc_ids = read_doc_ids(files[2])
        if digest([stream_digest(file) for file in files[:2]]) != shard.content_id:
            flaws[".bin"] = "changed"
        elif np.any(doc_ids[1:] < doc_ids[:-1]):
            flaws[".ids"] = "changed"
        elif shard.mask_id and stream_digest(survey.home.locate(shard.prefix + MASK)) != shard.mask_id:
            flaws[MASK] = "changed"
    return flaws


def _mend(stored: StoredResults, shard: Shard, suffix: str, repairs: Repairs) -> None:
    home = repairs.home
    models = [record for record in all_model_records(home) if shard in record.tokenized.shards]
    if any(_write_again(home, record, shard) for record in models):
        return
    for file, manifest in stored.manifests():
        if shard in manifest.outcome.read(Tokenized).shards:
            file.delete()
    for record in models if suffix not in _FREED else ():
        unusable = record_file(home, record.model_id)
        assert unusable
        model = f"version {record.version}" if record.version else f"model {record.model_id}"
        repairs.note_lost(f"What {model} read. It still loads, and every erasure counts it as affected.", unusable.uri)
        repairs.set_aside(unusable)
    repairs.set_aside(home.locate(shard.prefix + suffix))


def _write_again(home: Home, record: ModelRecord, shard: Shard) -> bool:
    """Tokenize the shard's documents from the model's snapshot, and keep the result if it is the same shard."""
    tables = Tables(home)
    curated = tables.find("curated")
    if not (curated and curated.snapshot_by_id(record.curated.snapshot_id or 0)):
        return False
    parts = [part for part in tables.parts(curated, record.curated.snapshot_id) if part.partition == _group(shard)]
    files = [(home.locate(part.uri), part.id_range or ALL_IDS) for part in parts]
    whole = CuratedSlice(*_group(shard), 0, files, is_chat=bool(shard.mask_id))
    peers = [each for each in record.tokenized.shards if _group(each) == _group(shard)]  # in order of doc_id
    first = sum(each.documents for each in peers[: peers.index(shard)])
    try:
        rows = (rows for file, _ in files for rows in whole.rows_of(file, "doc_id"))
        doc_ids = [*sorted(doc_id for each in rows for doc_id in each["doc_id"].to_pylist()), ALL_IDS[1]]
        if first + shard.documents >= len(doc_ids):
            return False
        documents = replace(whole, ids=(doc_ids[first], doc_ids[first + shard.documents]))
        with TemporaryDirectory(prefix="lakemill-") as scratch:
            tokenizer = record.tokenized
            task = ShardTask(documents, tokenizer, home.locate(tokenizer.tokenizer), home.locate(scratch), False, [])
            written = write_shard(task)
            if not isinstance(written, WrittenShard) or written.shard.identity != shard.identity:
                return False
            for suffix in (*SUFFIXES, MASK) if shard.mask_id else SUFFIXES:
                copy_file(home.locate(written.shard.prefix + suffix), home.locate(shard.prefix + suffix))
    except (DamagedFile, FileNotFoundError):
        return False
    return True


def _group(shard: Shard) -> tuple[str, str]:
    return shard.source, shard.split
