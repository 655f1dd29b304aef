"""Which registered versions hold, consumed or inherited some documents."""

from collections.abc import Collection, Iterator
from functools import cache, partial

from lakemill.artifacts import Record
from lakemill.errors import UsageError
from lakemill.lineage.replay import Replay
from lakemill.lineage.sidecars import Sidecars
from lakemill.model_records import ModelRecord, read_model_record
from lakemill.tracking.registry import Registry, Version


class Consumer(Record):
    version: int
    steps: list[int]  # its own; none if it only inherits
    inherited_from: list[int]  # the ancestors that consumed the document, nearest first


class Membership(Record):
    version: int
    split: str


class Versions:
    """The versions that were trained under this `home`, oldest first, each with its record."""

    def __init__(self, registry: Registry) -> None:
        self._home, self._sidecars = registry.home, Sidecars(registry.home)
        self._record = cache(partial(read_model_record, self._home))  # a chain of versions shares its ancestors
        records = ((each, self._record(each.model_id)) for each in registry.versions()[::-1])
        self.known = [(version, record) for version, record in records if record]

    def datasets(self, doc_id: str) -> list[Membership]:
        return [
            Membership(version=version.number, split=split)
            for version, record in self.known
            for split in sorted(
                {s.split for s in record.tokenized.shards if len(self._sidecars.find(s.prefix, {doc_id}))}
            )
        ]

    def consumers(self, doc_id: str) -> list[Consumer]:
        steps = {model_id: replay.steps({doc_id}) for model_id, replay in self._replays().items()}
        found = []
        for version, record in self.known:
            inherited = [number for number, earlier in self.ancestors(record) if steps[earlier.model_id]]
            if steps[record.model_id] or inherited:
                found.append(Consumer(version=version.number, steps=steps[record.model_id], inherited_from=inherited))
        return found

    def affected(self, doc_ids: Collection[str]) -> list[int]:
        """The versions that consumed any of the documents, and their descendants."""
        consumed = {model_id for model_id, replay in self._replays().items() if replay.consumed_any(doc_ids)}
        return [
            version.number
            for version, record in self.known
            if consumed & {record.model_id, *(earlier.model_id for _, earlier in self.ancestors(record))}
        ]

    def ancestors(self, record: ModelRecord) -> Iterator[tuple[int, ModelRecord]]:
        """Nearest first, including those that have been deleted from the registry."""
        while record.parent_version and (parent := self._record(record.parent_model_id)):
            yield record.parent_version, parent
            record = parent

    def _replays(self) -> dict[str, Replay]:
        records = {record.model_id: record for _, record in self.known}
        for _, record in self.known:
            records |= {earlier.model_id: earlier for _, earlier in self.ancestors(record)}
        return {model_id: Replay(self._home, record, self._sidecars) for model_id, record in records.items()}


def recorded(registry: Registry, ref: str) -> tuple[Version, ModelRecord]:
    version = registry.resolve(ref)
    record = read_model_record(registry.home, version.model_id)
    if record is None:
        raise UsageError(
            f"Version {version.number} was not trained under {registry.home.root}, so what it read is unknown here. "
            "Use the config of the pipeline that trained it."
        )
    return version, record
