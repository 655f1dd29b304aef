"""Counting repeated passages in Spark, and leaving each file's cuts in the cache for the scan.

Hashes go to buckets by value, and those that enough documents have come back to the tasks of their files. That happens
twice: for lines, which tells what text each document has of its own, and then for passages.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from lakemill.config.filters import Boilerplate
from lakemill.config.sources import Spark
from lakemill_etl.curation import rules
from lakemill_etl.curation.annotators.annotations import cache_name
from lakemill_etl.curation.annotators.annotator import Annotator
from lakemill_etl.curation.boilerplate.passages import FileLines, LineHashes, among
from lakemill_etl.curation.cuts import CUTS
from lakemill_etl.curation.rawfiles import RawFile, in_groups
from lakemill_etl.spark.jobs import Addressed, Blocks, Buckets, run_each
from lakemill_etl.tables.parts import gathered, read_part

VERSION = 1  # raised whenever the same lines would give other cuts
LINES_CACHE = cache_name(LineHashes())

_BATCH_BYTES = 32 << 20


@dataclass(frozen=True)
class Counting:
    """What the tasks of one count are given."""

    groups: list[list[RawFile]]  # each task's files
    settings: Mapping[str, Boilerplate]  # by source
    beside: Mapping[str, list[Annotator]]  # by source: the other annotators, which share the first reading of a file
    buckets: int
    cuts_name: str  # of the cache files; it stands for all the rows that are counted

    @property
    def fewest(self) -> int:
        return min(each.min_documents for each in self.settings.values())

    @property
    def most(self) -> int:
        return max(each.min_documents for each in self.settings.values())


def has_cuts(spark: Spark, files: list[RawFile], cuts_name: str) -> bool:
    """Whether the cache holds every file's cuts, undamaged."""
    groups = list(in_groups((file, 1 / 64) for file in files))
    return all(run_each(spark, "Checking the cache", partial(_has_cuts, cuts_name), groups))


def write_cuts(spark: Spark, counting: Counting) -> None:
    tasks = len(counting.groups)
    keyed = [files for group in counting.groups if (files := [file for file in group if file.keyed])]
    buckets = counting.buckets if keyed else 1
    messages = Buckets(Buckets.scatter(spark, partial(_messages, buckets), keyed), buckets)
    replaced = Buckets(messages.rescatter(partial(_replaced, counting)), tasks)

    def repeated(known: Buckets, *, of_passages: bool) -> Blocks:
        held = Buckets(known.rescatter_each(partial(_holders, counting, of_passages)), counting.buckets)
        return held.rescatter(partial(_repeated, counting))

    with_lines = replaced.plus(repeated(replaced, of_passages=False))
    Buckets(repeated(with_lines, of_passages=True), tasks).reduce("Finding boilerplate", partial(_write_cuts, counting))


def _has_cuts(cuts_name: str, files: list[RawFile]) -> bool:
    return all(file.cache(_doc_ids(file)).read(cuts_name) is not None for file in files)


def _doc_ids(file: RawFile) -> pa.ChunkedArray:
    return pa.concat_tables(read_part(file.location, ["doc_id"]))["doc_id"]


def _messages(buckets: int, files: list[RawFile]) -> Addressed:
    for rows in gathered((file.arrived(file.rows()) for file in files), _BATCH_BYTES):
        yield from rules.by_update_key(rows, buckets)


def _replaced(counting: Counting, tables: list[pa.Table]) -> Addressed:
    """Tell each task which of its messages were replaced: the versions of one article do not make it boilerplate."""
    if tables:
        _, gone = rules.partition(rules.drop_replaced(pa.concat_tables(tables)))
        yield from _to_tasks(counting, gone.select(["file", "row"]))


def _holders(counting: Counting, of_passages: bool, task: int, tables: list[pa.Table]) -> Addressed:
    """Send the hashes of a task's lines, or of its passages, each with the documents that hold it."""

    def of_files() -> Iterator[pa.Table]:
        replaced, common = _by_file(tables, "row"), _by_file(tables, "hash")
        for file in counting.groups[task]:
            if of_passages and file.number not in common:
                continue
            rows, settings = file.rows(), counting.settings[file.source]
            counts, lines = np.zeros(len(rows), bool), _lines(counting, file, rows["doc_id"])
            counts[rules.partition(file.arrived(rows))[0]["row"].to_numpy()] = True
            if file.number in replaced:
                counts[replaced[file.number]["row"].to_numpy()] = False
            hashes, documents = lines.hashes, lines.documents
            if of_passages:
                found = lines.candidates(settings.min_characters, common[file.number]["hash"].to_numpy())
                hashes, documents = found.hashes, lines.documents[found.first]
            names = rules.id_words(rows["doc_id"])[:, 0].astype(np.uint32)
            counted = counts[documents]
            hashes, holders = _thinned(hashes[counted], names[documents[counted]], counting.most)
            yield pa.table({"hash": hashes, "holder": holders, "file": np.full(len(hashes), file.number, np.int32)})

    for held in gathered(of_files(), _BATCH_BYTES):
        yield from rules.grouped(held, rules.range_of(held["hash"].to_numpy(), counting.buckets))


def _thinned(hashes: np.ndarray, holders: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Keep at most so many holders of each hash, so that a footer on every page does not flood one bucket."""
    crowded = among(hashes, _occurring(hashes, most + 1))
    some, theirs = _distinct(hashes[crowded], holders[crowded])
    early = np.ones(len(some), bool)
    early[most:] = some[most:] != some[: max(len(some) - most, 0)]
    return np.concatenate([hashes[~crowded], some[early]]), np.concatenate([holders[~crowded], theirs[early]])


def _repeated(counting: Counting, tables: list[pa.Table]) -> Addressed:
    """Send each hash that enough different documents hold, with their number, to the tasks of its files."""
    if not tables:
        return
    held = pa.concat_tables(tables)
    hashes = held["hash"].to_numpy()
    held = held.filter(among(hashes, _occurring(hashes, counting.fewest)))
    hashes = held["hash"].to_numpy()
    values, counts = np.unique(_distinct(hashes, held["holder"].to_numpy())[0], return_counts=True)
    hashes, files = _distinct(hashes, held["file"].to_numpy())
    found = pa.table({"hash": hashes, "file": files, "documents": counts[np.searchsorted(values, hashes)]})
    yield from _to_tasks(counting, found.filter(found["documents"].to_numpy() >= counting.fewest))


def _write_cuts(counting: Counting, task: int, tables: list[pa.Table]) -> None:
    repeated = _by_file(tables, "hash")
    for file in counting.groups[task]:
        doc_ids, settings = _doc_ids(file), counting.settings[file.source]
        cuts = pa.nulls(len(doc_ids), CUTS)
        if found := repeated.get(file.number):
            hashes = found["hash"].to_numpy()[found["documents"].to_numpy() >= settings.min_documents]
            cuts = _lines(counting, file, doc_ids).cuts(settings.min_characters, hashes)
        file.cache(doc_ids).write(counting.cuts_name, pa.table({"cuts": cuts}))


def _lines(counting: Counting, file: RawFile, doc_ids: pa.ChunkedArray) -> FileLines:
    columns = file.cache(doc_ids).read(LINES_CACHE)
    if columns is None:
        columns = file.annotations(doc_ids).of_all([LineHashes(), *counting.beside[file.source]])[0]
    return FileLines.of(columns["lines"])


def _occurring(hashes: np.ndarray, times: int) -> np.ndarray:
    """List the hashes that occur at least so many times, which is two or more."""
    ordered = np.sort(hashes)
    often = ordered[times - 1 :][ordered[times - 1 :] == ordered[: max(len(ordered) - times + 1, 0)]]
    return often[np.diff(often, prepend=~often[:1]) != 0]


def _distinct(hashes: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort the pairs, and drop the repeated ones."""
    codes = pa.array(hashes).dictionary_encode()
    values = codes.dictionary.to_numpy()
    order = np.argsort(values)
    ranks = np.argsort(order).astype(np.uint64)[codes.indices.to_numpy()]
    pairs = np.sort(ranks << np.uint64(32) | others.astype(np.uint64))  # one sort of one key is the fast kind
    pairs = pairs[np.diff(pairs, prepend=~pairs[:1]) != 0]
    return values[order][pairs >> np.uint64(32)], pairs.astype(np.uint32).astype(others.dtype)


def _to_tasks(counting: Counting, rows: pa.Table) -> Addressed:
    tasks = {file.number: task for task, group in enumerate(counting.groups) for file in group}
    lookup = np.zeros(max(tasks) + 1, np.int64)
    lookup[list(tasks)] = list(tasks.values())
    return rules.grouped(rows, lookup[rows["file"].to_numpy()])


def _by_file(tables: list[pa.Table], having: str) -> dict[int, pa.Table]:
    rows = rules.having(having, tables)
    return dict(rules.grouped(rows, rows["file"].to_numpy())) if rows else {}
