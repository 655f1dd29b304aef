"""Which registered versions hold, consumed or inherited some documents, and which of them cannot be checked."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

from lakemill.errors import LakemillError, UsageError
from lakemill.indexed.sidecars import Sidecars
from lakemill.lineage.documents import Consumer, Membership, Unchecked
from lakemill.lineage.replay import Replay
from lakemill.registry.model_records import (
    ModelRecord,
    all_model_records,
    read_variant_record,
    record_file,
    variant_records,
)
from lakemill.registry.registry import Registry, Version
from lakemill.storage.records import DamagedFile, read_record


@dataclass(frozen=True)
class Readers:
    """The versions that read some documents, themselves or through an ancestor, or that may have."""

    models: list[Consumer]  # oldest first, the unchecked ones included
    unchecked: list[Unchecked]

    @property
    def numbers(self) -> list[int]:
        return [model.version for model in self.models]


class Versions:
    """The registered versions, oldest first. `known` holds those whose record can be read, each with it."""

    def __init__(self, registry: Registry) -> None:
        self._home, self._sidecars = registry.home, Sidecars(registry.home)
        if registry.connection.has_no_database and all_model_records(self._home):  # "none" would be a false answer
            raise DamagedFile.at(str(registry.connection.database), "missing")
        self._record = cache(partial(_required_record, registry))  # a chain of versions shares its ancestors
        self._all = registry.versions()[::-1]
        self.known: list[tuple[Version, ModelRecord]] = []
        for version in self._all:
            with suppress(DamagedFile):
                self.known.append((version, self._record(version.model_id)))

    def datasets(self, doc_ids: Collection[str]) -> list[Membership]:
        """List the versions whose shards hold any of the documents, as far as their sidecars can be read."""
        found = set()
        for version, record in self.known:
            for shard in record.tokenized.shards:
                with suppress(LakemillError):
                    if len(self._sidecars.find(shard.prefix, doc_ids)):
                        found.add((version.number, shard.split))
        return [Membership(version=number, split=split) for number, split in sorted(found)]

    def readers(self, doc_ids: Collection[str], *, with_steps: bool = True) -> Readers:
        """Find the versions that consumed any of the documents, and their descendants.

        A version counts too if its own reading, or an ancestor's, cannot be replayed. Without `with_steps`, which is
        quicker for many documents, each consumer's `steps` is empty.
        """

        @cache
        def reading(model_id: str | None, until: int | None = None) -> tuple[bool, list[int], str | None]:
            """Return whether one model itself consumed a document, at which steps, and why that is unknown."""
            try:
                replay = Replay(self._home, self._record(model_id), self._sidecars, until)
                steps = replay.steps(doc_ids) if with_steps else []
                return bool(steps) if with_steps else replay.consumed_any(doc_ids), steps, None
            except LakemillError as error:
                return False, [], str(error)

        models, unchecked = [], []
        for version in self._all if doc_ids else ():
            consumed, steps, problem = reading(version.model_id)
            inherited = []
            for number, model_id, until in self._parents(version.model_id):
                theirs, _, their_problem = reading(model_id, until)
                inherited += [number] * theirs
                if their_problem and not problem:
                    problem = f"It descends from version {number}, which cannot be checked. {their_problem}"
            if problem:
                unchecked.append(Unchecked(version=version.number, reason=problem))
            if consumed or inherited or problem:
                models.append(Consumer(version=version.number, steps=steps, inherited_from=inherited))
        return Readers(models, unchecked)

    def variant_readers(self, doc_ids: Collection[str]) -> list[str]:
        """Name the variants that consumed any of the documents, themselves or through an ancestor, or that may have."""

        def has_read(record: ModelRecord, until: int | None = None) -> bool:
            try:
                if Replay(self._home, record, self._sidecars, until).consumed_any(doc_ids):
                    return True
                parent = self._record(record.parent_model_id) if record.parent_version else None
            except LakemillError:
                return True
            return parent is not None and has_read(parent, record.trained.parent_step)

        return [name for name, record in variant_records(self._home).items() if doc_ids and has_read(record)]

    def ancestors(self, record: ModelRecord) -> Iterator[tuple[int, ModelRecord | None]]:
        """Yield a model's ancestors, nearest first, including those that have been deleted from the registry.

        One whose record cannot be read comes with None, and is the last.
        """
        if record.parent_version is None:
            return
        line = [(record.parent_version, record.parent_model_id, None), *self._parents(record.parent_model_id)]
        for number, model_id, _ in line:
            try:
                yield number, self._record(model_id)
            except DamagedFile:
                yield number, None

    def _parents(self, model_id: str | None) -> Iterator[tuple[int, str | None, int | None]]:
        """Yield each ancestor's version and id, and the step at which the line left it, if that was not its last."""
        with suppress(DamagedFile):
            while (record := self._record(model_id)).parent_version:
                model_id = record.parent_model_id
                yield record.parent_version, model_id, record.trained.parent_step


def _required_record(registry: Registry, model_id: str | None) -> ModelRecord:
    file = record_file(registry.home, model_id)
    if file is None:
        raise DamagedFile("It was not registered by lakemill, so nothing records what it read.")
    return read_record(file, ModelRecord)


def recorded(registry: Registry, ref: str) -> tuple[Version, ModelRecord]:
    """Find the version that `ref` names, with its record, or refuse one that has none here."""
    version = registry.resolve(ref)
    file = record_file(registry.home, version.model_id)
    if file is None:
        raise UsageError(f"Version {version.number} was not registered by lakemill, so what it read is unknown.")
    if not file.exists():
        raise UsageError(
            f"Version {version.number} has no record at {file}, so what it read is unknown here. If it was not trained "
            f"under {registry.home.root}, use the config of the pipeline that trained it. If it was, run "
            "`lakemill repair`."
        )
    return version, read_record(file, ModelRecord)


def traced(registry: Registry, ref: str) -> tuple[Version | None, ModelRecord]:
    """Find the record of what `ref` names: a version as `recorded` does, or else a variant."""
    if (record := read_variant_record(registry.home, ref)) and registry.by_alias(ref) is None:
        return None, record
    return recorded(registry, ref)
