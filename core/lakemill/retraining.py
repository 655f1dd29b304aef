"""Whether a run should train at all, and whether it starts from the champion."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from lakemill.artifacts import Champion, Shard, Tokenized
from lakemill.config import Config
from lakemill.erasures import ERASED
from lakemill.errors import UsageError
from lakemill.home import Home
from lakemill.model_records import read_model_record
from lakemill.stage import StageContext
from lakemill.storage import Location
from lakemill.tracking.registry import CHAMPION, Registry

log = logging.getLogger(__name__)

DOC_ID = np.dtype("V16")


def find_champion(registry: Registry, scratch: Location) -> Champion | None:
    version = registry.by_alias(CHAMPION)
    if version is None:
        return None
    home = registry.home
    record = read_model_record(home, version.model_id)
    if record is None:
        if home.config.retrain.mode == "continue":
            raise UsageError(
                f"The champion, version {version.number}, was not trained under {home.root}, so what it has seen is "
                "unknown. Run once with --set retrain.mode=scratch."
            )
        return None
    export = record.trained.export
    if home.config.retrain.mode == "continue" and not _has_weights(home.locate(export)):  # freed by `gc`
        export = (scratch / "champion").uri
        with (scratch / "champion").writing() as folder:
            registry.export(version, folder)
    return Champion(
        version=version.number,
        recipe=record.recipe,
        model_id=record.model_id,
        export=export,
        data=record.tokenized,
        fixed_inputs=record.fixed_inputs,
        erasures=version.tags.get(ERASED, ""),
    )


def _has_weights(export: Location) -> bool:
    return any(file.name.endswith(".safetensors") for file in export.children())


def continues_from(champion: Champion | None, config: Config) -> bool:
    if champion is None or config.retrain.mode != "continue":
        return False
    changed = _changed_sections(champion, config) & {"model", "tokenizer"}
    if changed:
        log.warning(
            "The %s config differs from the champion's, so this run trains from scratch.", " and ".join(sorted(changed))
        )
    elif champion.erasures and not config.retrain.allow_erased_parent:
        raise UsageError(
            f"The champion, version {champion.version}, has read documents that were erased since, and a model that "
            "continues from it would inherit them. Run once with --set retrain.mode=scratch, or set "
            "retrain.allow_erased_parent to true."
        )
    return not changed


def reason_to_wait(context: StageContext, fixed_inputs: dict[str, Any]) -> str | None:
    """Why training now would be a waste, if it would."""
    champion, config = context.champion, context.config
    wanted = config.retrain.min_new_documents
    if champion is None or wanted == 0 or _changed_sections(champion, config):
        return None
    if champion.fixed_inputs != fixed_inputs or (champion.erasures and context.parent is None):
        return None
    shards = context.upstream["tokenize"].read(Tokenized).shards
    before, now = doc_ids(context.home, champion.data.shards), doc_ids(context.home, shards)
    count = len(np.setdiff1d(now, before))
    if context.parent is None:  # a model trained afresh also sheds what was removed
        count = max(count, len(np.setdiff1d(before, now)))
    if count < wanted:
        return f"{count:,} new documents since version {champion.version}; retrain.min_new_documents is {wanted:,}"
    trainable = doc_ids(context.home, (shard for shard in shards if shard.split == "train"))
    if context.parent and not len(np.setdiff1d(trainable, before)):
        return f"all {count:,} new documents since version {champion.version} are held out"
    return None


def doc_ids(home: Home, shards: Iterable[Shard]) -> np.ndarray:
    return np.frombuffer(b"".join(home.locate(f"{shard.prefix}.ids").read_bytes() for shard in shards), DOC_ID)


def default_recipe(config: Config) -> dict[str, Any]:
    return {**Config(name=config.name, sources=config.sources).recipe(), "weights": {}}


def _changed_sections(champion: Champion, config: Config) -> set[str]:
    defaults = default_recipe(config)
    # A key that the champion's release did not have counts as its default.
    return {
        name for name, section in config.recipe().items() if defaults[name] | champion.recipe.get(name, {}) != section
    }
