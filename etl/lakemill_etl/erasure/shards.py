"""Erasure in token shards. A document's tokens become end tokens, so that every other one keeps its place."""

import shutil
from collections.abc import Collection, Iterator
from functools import cache

import numpy as np
from tokenizers import Tokenizer

from lakemill.artifacts import Tokenized
from lakemill.cache import read_manifest
from lakemill.home import Home
from lakemill.indexed.samples import StoredShard
from lakemill.lineage.sidecars import Sidecars
from lakemill.model_records import all_model_records
from lakemill.runs import Run
from lakemill.storage import Location


def erase_from_shards(home: Home, doc_ids: Collection[str]) -> None:
    known, sidecars = _known(home), Sidecars(home)
    tainted = {prefix: found for prefix in known if len(found := sidecars.find(prefix, doc_ids))}
    for manifest, result in _published(home):  # first, so that no run takes these shards for what they were
        if any(shard.prefix in tainted for shard in result.shards):
            manifest.delete()
    for prefix, numbers in tainted.items():
        _blank(home, prefix, sidecars, numbers, known[prefix].eod_id)
    # What no result lists is from an abandoned attempt, and may lack the sidecar that would tell what it holds.
    for info in list((home.stages / "tokenize").walk()):
        if info.uri.rpartition(".")[0] not in known and not info.uri.endswith((".json", ".idx", ".ids")):
            home.locate(info.uri).delete()


def ids_containing(home: Home, among: Collection[str], text: str) -> set[str]:
    """Which of these documents, whose text is in no table any more, hold `text` in some shard."""
    sidecars, found = Sidecars(home), set()
    load = cache(lambda uri: Tokenizer.from_buffer(home.locate(uri).read_bytes()))
    for prefix, result in _known(home).items() if among else ():
        if len(numbers := sidecars.find(prefix, among)):
            shard, tokenizer = StoredShard(prefix, home.locate), load(result.tokenizer)
            holders = (number for number in numbers.tolist() if text in tokenizer.decode(shard[number].tolist()))
            found |= {sidecars.doc_id(prefix, number) for number in holders}
    return found


def _published(home: Home) -> Iterator[tuple[Location, Tokenized]]:
    for entry in (home.stages / "tokenize").children():
        if entry.name.isalnum() and (manifest := read_manifest(entry / "manifest.json")):
            yield entry / "manifest.json", manifest.outcome.read(Tokenized)


def _known(home: Home) -> dict[str, Tokenized]:
    """The shards of finished results that still have their tokens, each with a result that lists it."""
    results = [result for _, result in _published(home)] + [record.tokenized for record in all_model_records(home)]
    for run in Run.newest_first(home):
        if (record := run.records().get("tokenize")) and record.done and not record.halts:
            results.append(record.outcome.read(Tokenized))
    stored = {info.uri for info in (home.stages / "tokenize").walk()}
    return {
        shard.prefix: result
        for result in results
        for shard in result.shards
        if {f"{shard.prefix}.{suffix}" for suffix in ("bin", "idx", "ids")} <= stored
    }


def _blank(home: Home, prefix: str, sidecars: Sidecars, numbers: np.ndarray, eod_id: int) -> None:
    index, file = sidecars.index(prefix), home.locate(f"{prefix}.bin")
    with home.locate(prefix.rpartition("/")[0]).writing() as folder:
        if not file.is_local:
            with file.open() as stored, open(folder / file.name, "wb") as copy:
                shutil.copyfileobj(stored, copy)
        with open(folder / file.name, "r+b") as tokens:
            for number in numbers.tolist():
                tokens.seek(index.offsets[number])
                tokens.write(np.full(index.lengths[number], eod_id, index.dtype).tobytes())
