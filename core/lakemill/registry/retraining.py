"""Whether a run should train at all, and whether it starts from the champion."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lakemill.config import Config
from lakemill.errors import LakemillError, UsageError
from lakemill.indexed.doc_ids import doc_ids_of, ids_file, read_doc_ids
from lakemill.registry.connection import RegistryUnreachable
from lakemill.registry.history import ChampionHistory
from lakemill.registry.model_records import ModelRecord, read_model_record, record_file, whole_model_record
from lakemill.registry.registry import CHAMPION, Registry, Version
from lakemill.storage import Location
from lakemill.storage.artifacts import Champion, Prepared, Shard
from lakemill.storage.home import Home

log = logging.getLogger(__name__)


def choose_start(registry: Registry, scratch: Location) -> Prepared:
    """Find the champion, and decide what the run trains from. Weights that `gc` has freed are copied to `scratch`."""
    return start_beside(registry, registry.by_alias(CHAMPION), scratch)


def start_beside(registry: Registry, version: Version | None, scratch: Location) -> Prepared:
    """Decide what a run trains from if this version is the champion."""
    home, retrain = registry.home, registry.home.config.retrain
    if version is None:
        return Prepared()
    if version.erased and not (retrain.mode == "continue" and retrain.allow_erased_parent):
        record = whole_model_record(home, version.model_id)  # it is on its way out, so its damage stops nothing
        champion = describe(version.number, record, version.erasures) if record else None
        if retrain.mode == "continue":
            return _recover(registry, version, champion, scratch)
        return Prepared(champion=champion)
    record = read_model_record(home, version.model_id)
    if record is None:
        if retrain.mode == "continue":
            raise UsageError(
                f"The champion, version {version.number}, was not trained under {home.root}, or its record is lost "
                f"({record_file(home, version.model_id) or 'it names none'}), so what it has seen is unknown. "
                "Run `lakemill repair`, or run once with --set retrain.mode=scratch."
            )
        return Prepared()
    champion = describe(version.number, record, version.erasures)
    if not continues_from(champion, home.config):
        return Prepared(champion=champion)
    champion, no_branch = with_branch(home, with_weights(registry, version, champion, scratch), record)
    return Prepared(champion=champion, continues=True, no_branch=no_branch)


def continues_from(champion: Champion, config: Config) -> bool:
    """Decide whether the config lets a run train onward from the champion."""
    if config.retrain.mode != "continue":
        return False
    if changed := changed_shape(champion, config):
        log.warning("The %s config differs from the champion's, so this run trains from scratch.", changed)
    return not changed


def _recover(registry: Registry, erased: Version, champion: Champion | None, scratch: Location) -> Prepared:
    """Start from the newest clean ancestor of an erased champion that can be continued, or else afresh."""
    home, problem = registry.home, f"The champion, version {erased.number}, is marked erased, so this run"
    for version, record in _clean_ancestors(registry, erased):
        ancestor = describe(version.number, record, version.erasures)
        if changed_shape(ancestor, home.config):
            continue
        try:
            for shard in ancestor.data.shards:
                read_doc_ids(ids_file(home, shard.prefix), shard.documents)
            ancestor = with_weights(registry, version, ancestor, scratch / str(version.number))
        except RegistryUnreachable:
            raise
        except LakemillError as error:
            log.warning("Version %d is clean, but cannot be continued. %s", version.number, error)
            continue
        recovery = f"{problem} continues from its newest usable clean ancestor, version {version.number}."
        ancestor, no_branch = with_branch(home, ancestor, record)
        return Prepared(champion=champion, ancestor=ancestor, recovery=recovery, no_branch=no_branch)
    start = home.config.model.from_ or "scratch"
    return Prepared(champion=champion, recovery=f"{problem} trains from {start}: it has no usable clean ancestor.")


def _clean_ancestors(registry: Registry, version: Version) -> Iterator[tuple[Version, ModelRecord]]:
    """Yield the registered ancestors that no erasure affects, nearest first.

    A version that was rolled back is left out with its descendants, since the gate would refuse what came of them.
    """
    registered = {each.number: each for each in registry.versions()}
    by_model_id = {each.model_id: each for each in registered.values() if each.model_id}
    line: list[tuple[int, Version | None, ModelRecord | None]] = []
    current: Version | None = version
    record = whole_model_record(registry.home, version.model_id)
    while True:
        if record:
            number, model_id = record.parent_version, record.parent_model_id
            current = by_model_id.get(model_id or "")
        else:  # the registry names the parent too
            number = current.parent if current else None
            current = registered.get(number or 0)
            model_id = current.model_id if current else None
        if number is None or any(number == earlier for earlier, _, _ in line):
            break
        record = whole_model_record(registry.home, model_id)
        line.append((number, current, record))
    rolled_back = ChampionHistory(registry).rolled_back()
    for position, (_, ancestor, record) in enumerate(line):
        its_line = (number for number, _, _ in line[position:])
        if ancestor and record and not ancestor.erased and rolled_back.isdisjoint(its_line):
            yield ancestor, record


def describe(number: int, record: ModelRecord, erasures: Sequence[str]) -> Champion:
    return Champion(
        version=number,
        recipe=record.recipe,
        model_id=record.model_id,
        export=record.trained.export,
        data=record.tokenized,
        fixed_inputs=record.fixed_inputs,
        erasures=" ".join(erasures),
    )


def has_weights(home: Home, model: Champion) -> bool:
    return any(file.name.endswith(".safetensors") for file in home.locate(model.export).children())


def with_weights(registry: Registry, version: Version, parent: Champion, scratch: Location) -> Champion:
    """Make sure that a parent's export has its weights, by fetching them from MLflow if `gc` has freed them."""
    if has_weights(registry.home, parent):
        return parent
    with (scratch / "champion").writing() as folder:
        registry.export(version, folder)
    return parent.model_copy(update={"export": (scratch / "champion").uri})


def with_branch(home: Home, parent: Champion, record: ModelRecord) -> tuple[Champion, str | None]:
    """Go on from before a parent's decay if the config asks for that, or else say what is in the way."""
    train, checkpoint = home.config.train, record.trained.before_decay
    if train.decay != "wsd" or not home.config.retrain.from_before_decay:
        return parent, None
    if checkpoint is None:
        obstacle = "it kept no checkpoint from before a decay"
    elif (theirs := parent.recipe["train"].get("optimizer", "adamw")) != train.optimizer:
        obstacle = f"its checkpoint holds the state of {theirs}, and train.optimizer is {train.optimizer}"
    elif parent.erasures:
        obstacle = "it is marked erased, which holds for the whole of it"
    elif not home.locate(checkpoint.uri).exists():
        obstacle = f"its checkpoint of step {checkpoint.step:,} is gone"
    elif not home.locate(record.trained.data_plan).exists():
        obstacle = "its data plan is gone"
    else:
        return parent.model_copy(update={"branch": checkpoint}), None
    return (
        parent,
        f"The run continues from the final weights of version {parent.version}, with a new optimizer: {obstacle}.",
    )


def changed_shape(parent: Champion, config: Config) -> str:
    """Name the changed sections of the config that rule out continuing from a model, or return "" if none has."""
    return " and ".join(sorted(_changed_sections(parent, config) & {"model", "tokenizer"}))


def reason_to_wait(
    home: Home, champion: Champion | None, parent: Champion | None, shards: list[Shard], fixed_inputs: dict[str, Any]
) -> str | None:
    """Say why training on `shards` now would be a waste, or return None if it is worth it."""
    config = home.config
    wanted = config.retrain.min_new_documents
    if champion is None or wanted == 0 or _changed_sections(champion, config):
        return None
    continues = parent is not None and parent.model_id == champion.model_id
    if champion.fixed_inputs != fixed_inputs or (champion.erasures and not continues):
        return None
    before, now = doc_ids_of(home, champion.data.shards), doc_ids_of(home, shards)
    count = len(np.setdiff1d(now, before))
    if not continues:  # a model trained afresh also sheds what was removed
        count = max(count, len(np.setdiff1d(before, now)))
    if count < wanted:
        return f"{count:,} new documents since version {champion.version}; retrain.min_new_documents is {wanted:,}"
    trainable = doc_ids_of(home, (shard for shard in shards if shard.split == "train"))
    if continues and not len(np.setdiff1d(trainable, before)):
        return f"all {count:,} new documents since version {champion.version} are held out"
    return None


def default_recipe(config: Config) -> dict[str, Any]:
    return {**Config(name=config.name, sources=config.sources).recipe(), "weights": {}}


def _changed_sections(champion: Champion, config: Config) -> set[str]:
    # A key that the champion's release lacked is absent from both recipes while it has its default.
    return {name for name, section in config.recipe().items() if champion.recipe.get(name, {}) != section}
