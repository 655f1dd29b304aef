"""A model that is to be scored: its name, what identifies its weights, and how to load it if a score is missing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lakemill.registry.model_records import ModelRecord, read_model_record, read_variant_record
from lakemill.registry.registry import Registry, Version
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill_serving.references import BASE, ModelFolder, base_folder, resolve_ref

if TYPE_CHECKING:
    from lakemill_serving.loading import LoadedModel

BASE_NAME = "the base model"


@dataclass(frozen=True)
class Contender:
    name: str  # as a sentence has it, such as "version 3"
    key: str  # names its folder in the cache of scores
    window: int  # the tokens of text that it reads at once
    load: Callable[..., "LoadedModel"]  # takes `device` and `precision`
    version: int | None = None
    record: ModelRecord | None = None
    erased: bool = False  # it may recite erased documents, so nothing that it writes is kept or shown


def of_version(registry: Registry, version: Version) -> Contender:
    """A registered version reads with the context that it was trained on."""

    def load(**options: Any) -> "LoadedModel":
        from lakemill_serving.loading import load_version

        return load_version(registry, version, **options)

    record = read_model_record(registry.home, version.model_id)
    key = record.model_id if record else digest([version.source, version.number, version.created.isoformat()])
    window = record.recipe["train"]["seq_len"] if record else registry.home.config.train.seq_len
    return Contender(f"version {version.number}", key, window, load, version.number, record, version.erased)


def of_folder(home: Home, folder: ModelFolder, name: str, key: str | None = None, erased: bool = False) -> Contender:
    """Any other model reads with the config's context, as a longer one would flatter it beside the pipeline's own."""

    def load(**options: Any) -> "LoadedModel":
        from lakemill_serving.loading import load_folder

        return load_folder(folder, name, **options)

    return Contender(name, key or folder.content_id(), home.config.train.seq_len, load, erased=erased)


def of_variant(home: Home, name: str, record: ModelRecord) -> Contender:
    """A variant reads with the context that it was trained on, as a version does."""
    folder = of_folder(home, ModelFolder(record.trained.export, home.config.s3), f"variant {name}", record.model_id)
    return replace(folder, window=record.recipe["train"]["seq_len"], record=record)


def of_base(home: Home, record: ModelRecord | None = None) -> Contender | None:
    """The model of `model.from`, if there is one. On the Hub, it is the revision that `record`'s training took."""
    if not home.config.model.from_:
        return None
    came_from_it = record and record.recipe.get("model", {}).get("from") == home.config.model.from_
    revision = record.fixed_inputs.get("model.from") if record and came_from_it else None
    return of_folder(home, base_folder(home.config, revision), BASE_NAME)


def of_ref(home: Home, ref: str) -> Contender:
    """Find what a user names: an alias, a version, a variant, a folder, a Hugging Face id or `base`."""
    if ref == BASE and (base := of_base(home)):  # even beside a folder of that name
        return base
    found = resolve_ref(ref, home.config)
    if isinstance(found, ModelFolder):
        record = read_variant_record(home, ref)
        is_variant = record is not None and record.trained.export == found.place
        return of_variant(home, ref, record) if record and is_variant else of_folder(home, found, ref)
    return of_version(*found)
