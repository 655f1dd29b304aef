"""`trace model`: what a version was made from, and how that differs from its parent."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lakemill.errors import LakemillError
from lakemill.indexed.doc_ids import DamagedDocIds, doc_ids_of
from lakemill.lineage.breakdown import ValueFinder, ValueUse, break_down
from lakemill.lineage.replay import Replay
from lakemill.lineage.versions import Versions, traced
from lakemill.registry.model_records import ModelRecord
from lakemill.registry.registry import Registry
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home
from lakemill.storage.records import REPAIR, DamagedFile

log = logging.getLogger(__name__)


class SourceUse(Record):
    documents: int | None  # in the train split; None for an `indexed` source
    held_out_documents: int | None
    tokens: int  # that training could draw on
    consumed_tokens: int


class Changes(Record):
    against: int  # the parent, or for a model trained afresh the version before it
    config: dict[str, tuple[Any, Any]]  # before, after
    documents_added: int
    documents_removed: int


class ModelTrace(Record):
    version: int | None  # None for a variant
    variant: str | None = None
    aliases: list[str]
    run_id: str
    lakemill_version: str
    ancestors: list[int]  # nearest first
    parent_step: int | None = None  # it inherits the parent's steps up to this one; None for all of them
    erasures: list[str]
    table: str
    snapshot_id: int | None
    raw_snapshot_id: int | None
    kafka_offsets: dict[str, dict[str, int]]
    sources: dict[str, SourceUse]
    steps: int
    tokens: int
    spikes: list[int]
    skipped_steps: list[int] = []
    config: dict[str, Any]
    changes: Changes | None
    metadata: dict[str, list[ValueUse]] = {}  # by field


def trace_model(registry: Registry, ref: str, by: Sequence[str] = (), find: ValueFinder | None = None) -> ModelTrace:
    """Trace a version. With `find`, also break its tokens down by the metadata fields in `by`."""
    version, record = traced(registry, ref)
    versions, curated = Versions(registry), record.curated
    ancestors = list(versions.ancestors(record))
    older = [
        (each.number, earlier) for each, earlier in versions.known[::-1] if not version or each.number < version.number
    ]
    compared = ancestors or older
    return ModelTrace(
        version=version.number if version else None,
        variant=None if version else ref,
        aliases=list(version.aliases) if version else [],
        run_id=record.run_id,
        lakemill_version=record.lakemill_version,
        ancestors=[number for number, _ in ancestors],
        parent_step=record.trained.parent_step,
        erasures=version.erasures if version else [],
        table=curated.table,
        snapshot_id=curated.snapshot_id,
        raw_snapshot_id=curated.raw_snapshot_id,
        kafka_offsets=curated.kafka_offsets,
        sources=_sources(registry.home, record),
        steps=record.trained.steps,
        tokens=record.trained.tokens,
        spikes=sorted(record.trained.spikes),
        skipped_steps=record.trained.skipped_steps,
        config=record.recipe,
        changes=_changes(registry.home, *compared[0], record) if compared else None,
        metadata=_by_metadata(registry.home, record, ancestors, by, find) if find else {},
    )


def _by_metadata(
    home: Home,
    record: ModelRecord,
    ancestors: list[tuple[int, ModelRecord | None]],
    by: Sequence[str],
    find: ValueFinder,
) -> dict[str, list[ValueUse]]:
    """Break the tokens down. Damage is an error if a field was asked for, since half an answer would mislead."""
    try:
        if lost := [number for number, earlier in ancestors if earlier is None]:
            raise DamagedFile(f"The record of its ancestor, version {lost[0]}, is missing or damaged. {REPAIR}")
        return break_down(home, record, [(number, earlier) for number, earlier in ancestors if earlier], by, find)
    except LakemillError as error:
        if by:
            raise
        log.warning("Its tokens cannot be broken down by metadata. %s", error)
        return {}


def _sources(home: Home, record: ModelRecord) -> dict[str, SourceUse]:
    replay, uses = Replay(home, record), {}
    plan, read = replay.plan, replay.tokens_read()
    for source in dict.fromkeys(stream.source for stream in plan.streams):
        streams = [pair for pair in zip(plan.streams, read, strict=True) if pair[0].source == source]
        shards = [shard for shard in record.tokenized.shards if shard.source == source]
        trained = sum(shard.documents for shard in shards if shard.split == "train")
        uses[source] = SourceUse(
            documents=trained if shards else None,
            held_out_documents=sum(shard.documents for shard in shards) - trained if shards else None,
            tokens=sum(stream.tokens for stream, _ in streams),
            consumed_tokens=sum(tokens for _, tokens in streams),
        )
    return uses


def _changes(home: Home, number: int, earlier: ModelRecord | None, record: ModelRecord) -> Changes | None:
    """Compare a model with version `number`, or warn and return None if damage to that one prevents it."""
    after = np.unique(doc_ids_of(home, record.tokenized.shards))
    try:
        if earlier is None:
            raise DamagedFile(f"Its record is missing or damaged, so any earlier ancestors are unknown. {REPAIR}")
        before = np.unique(doc_ids_of(home, earlier.tokenized.shards))
    except (DamagedFile, DamagedDocIds) as error:
        log.warning("The changes since version %d cannot be shown. %s", number, error)
        return None
    shared = len(np.intersect1d(before, after, assume_unique=True))
    old, new = (dict(_settings(each)) for each in (earlier, record))
    return Changes(
        against=number,
        config={key: (old.get(key), new.get(key)) for key in sorted(old | new) if old.get(key) != new.get(key)},
        documents_added=len(after) - shared,
        documents_removed=len(before) - shared,
    )


def _settings(record: ModelRecord) -> Iterator[tuple[str, Any]]:
    yield "lakemill_version", record.lakemill_version
    for section, values in record.recipe.items():
        yield from ((f"{section}.{key}", value) for key, value in values.items())
