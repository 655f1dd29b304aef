"""Beginning a variant: what it may change, and which config is production's."""

import os
from collections.abc import Sequence

from pydantic import TypeAdapter, ValidationError

from lakemill import secrets
from lakemill.config import Config
from lakemill.config.section import Name
from lakemill.config.serving import Sync
from lakemill.errors import UsageError
from lakemill.pipeline.config_file import load_config
from lakemill.storage.variants import Variant

TRIED_SECTIONS = ("sources", "curate", "tokenizer", "model", "train", "parallel", "retrain")
PRODUCTION_PIN = "-of-production"  # after a stage's name
_MEAN_A_MODEL = ("champion", "challenger", "base", "preview")
_AFTER_INGESTION = {"weight", "curate"}  # the keys of a source


def section_of(override: str) -> str:
    return override.partition("=")[0].replace("[", ".").partition(".")[0]


def production_config(file: str | os.PathLike[str], overrides: Sequence[str]) -> Config:
    """Load the config with only the overrides that say where things are, or how models are judged."""
    return load_config(
        file, [each for each in overrides if section_of(each) not in (*TRIED_SECTIONS, "ingest", "sync")]
    )


def check_name(name: str, what: str = "A variant") -> None:
    try:
        TypeAdapter(Name).validate_python(name)
    except ValidationError:
        raise UsageError(
            f'{what}\'s name is up to 64 letters, digits, "_" and "-", and starts with a letter or a digit.'
        ) from None
    if name in _MEAN_A_MODEL or name.removeprefix("v").isdecimal():
        raise UsageError(f'{what} cannot be named "{name}", which already stands for a model. Choose another name.')


def as_variant(name: str, config: Config, production: Config, parent: str | None = None) -> tuple[Config, Variant]:
    """Check that a config can run beside production's, and return it as the variant will have it."""
    check_name(name)
    if changed := _changed_reading(config, production):
        raise UsageError(
            f"A variant trains on the rows that production ingests, so it cannot change {changed}. "
            f"To try that, run it as a pipeline of its own: lakemill run --set name={production.name}-trial ..."
        )
    # It must not train on the documents that it is scored on, nor replace the weights that production pushes.
    fraction = max(config.curate.validation_fraction, production.curate.validation_fraction)
    changes: dict[str, object] = {"curate": config.curate.model_copy(update={"validation_fraction": fraction})}
    if config.sync.url == production.sync.url:
        changes["sync"] = Sync()
    if parent:
        changes["retrain"] = config.retrain.model_copy(update={"mode": "continue"})
    variant = Variant(name=name, production=secrets.hide(production.plain()), parent=parent)
    return config.model_copy(update=changes), variant


def _changed_reading(config: Config, production: Config) -> str | None:
    """Name a setting by which ingestion would give other rows than production's."""
    if config.ingest != production.ingest:
        return "the section ingest"
    theirs = {source.name: source.plain(exclude=_AFTER_INGESTION) for source in production.sources}
    for number, source in enumerate(config.sources):
        if source.indexed:
            continue
        if source.name not in theirs:
            return f'the sources by adding "{source.name}"'
        for key, value in source.plain(exclude=_AFTER_INGESTION).items():
            if value != theirs[source.name].get(key):
                return f"sources[{number}].{key}"
    return None
