"""Finding the model that a user names, without loading it: in the registry, in a folder or on Hugging Face."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from lakemill import hub
from lakemill.config import Config
from lakemill.config.operations import S3
from lakemill.errors import LakemillError, UsageError
from lakemill.registry.model_records import read_variant_record
from lakemill.registry.registry import CHALLENGER, CHAMPION, Registry, Version
from lakemill.storage import locate
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home

log = logging.getLogger(__name__)

BASE = "base"
ConfigSource = Config | Callable[[], Config] | None
WHAT_NAMES_A_MODEL = "Name an alias, a version, a model folder or a Hugging Face model id."


@dataclass(frozen=True)
class ModelFolder:
    """A Hugging Face folder: on a disk, in S3, or on the Hub."""

    place: str  # an absolute path, an s3:// URI or an id
    s3: S3 | None = None
    revision: str | None = None  # on the Hub, a commit. By default, the newest
    tokenizer: "ModelFolder | None" = None  # in place of its own: a folder, or a tokenizer.json

    @property
    def on_hub(self) -> bool:
        return not self.place.startswith(("/", "s3://"))

    def fetch(self) -> str:
        """Return what `from_pretrained` takes: a path on this machine, or the id."""
        if self.on_hub:
            return self.place
        try:
            return str(locate(self.place, self.s3).fetch())
        except FileNotFoundError:
            raise UsageError(f"{self.place} is not a model folder: it does not exist. {WHAT_NAMES_A_MODEL}") from None

    def content_id(self) -> str:
        """Hash the commit on the Hub, or else the files' sizes and versions. No weight is read."""
        files = self.revision or self._newest_commit() if self.on_hub else self._files()
        return digest([self.place, files, self.tokenizer and self.tokenizer.content_id()])

    def _files(self) -> list[tuple[str, str]]:
        return sorted((info.uri, info.version) for info in locate(self.place, self.s3).walk())

    def _newest_commit(self) -> str:
        try:
            file = hub.fetch(self.place, "config.json") or hub.fetch(self.place, "tokenizer.json")
        except hub.UnknownRepository:
            file = None
        except hub.HubError as cause:
            raise LakemillError(
                f"Cannot download {self.place} from Hugging Face ({cause}). Check the name, the network and HF_TOKEN."
            ) from None
        if file is None:
            raise UsageError(f'"{self.place}" is no folder, and no model that you can read on Hugging Face.')
        return file.parent.name  # snapshots/COMMIT/


def base_folder(config: Config, revision: str | None = None) -> ModelFolder:
    """Locate `model.from`, with the tokenizer that training takes for it."""
    if not config.model.from_:
        raise UsageError(f'"{BASE}" names the model of model.from, which {config.name} does not set.')
    tokenizer = ModelFolder(config.tokenizer.from_, config.s3) if config.tokenizer.from_ else None
    folder = ModelFolder(config.model.from_, config.s3, tokenizer=tokenizer)
    return replace(folder, revision=revision) if folder.on_hub else folder


def resolve_ref(ref: str, config: ConfigSource) -> ModelFolder | tuple[Registry, Version]:
    """Find what an alias, a version, `base`, a folder or a Hugging Face id names. The first three need `config`."""
    if ref.startswith("s3://"):
        return ModelFolder(ref, _s3_settings(config))
    if ref in (CHAMPION, CHALLENGER) or ref.isdecimal():
        return _registered(ref, config)
    if ref.startswith((".", "/", "~")) or os.path.isdir(ref):
        return ModelFolder(os.path.abspath(os.path.expanduser(ref)))
    if "/" in ref:
        return ModelFolder(ref)
    # A bare word is an alias if the registry has it, and otherwise `base`, a variant or an id such as "gpt2".
    try:
        return _registered(ref, config)
    except UsageError as unknown:
        if ref == BASE:
            return base_folder(_config(ref, config))
        if variant := _variant(ref, config):
            return variant
        try:
            ModelFolder(ref).content_id()
        except LakemillError:
            raise UsageError(f'"{ref}" is no folder and no Hugging Face model. {unknown}') from None
        return ModelFolder(ref)


def _registered(ref: str, config: ConfigSource) -> tuple[Registry, Version]:
    registry = Registry(Home.open(_config(ref, config), create=False))
    version = registry.resolve(ref)
    if version.erased_warning:
        log.warning("%s", version.erased_warning)
    return registry, version


def _variant(ref: str, config: ConfigSource) -> ModelFolder | None:
    try:
        home = Home(_config(ref, config))
    except UsageError:
        return None
    record = read_variant_record(home, ref)
    return ModelFolder(record.trained.export, home.config.s3) if record else None


def _config(ref: str, config: ConfigSource) -> Config:
    if config is None:
        raise UsageError(f'"{ref}" names a model of a pipeline, so it needs the config of that pipeline.')
    return config() if callable(config) else config


def _s3_settings(config: ConfigSource) -> S3 | None:
    """Take the config's way to S3. A folder there also loads where there is no config."""
    try:
        return _config("", config).s3
    except UsageError:
        return None
