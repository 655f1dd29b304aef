"""A pipeline's registered model in MLflow: its versions, their tags and their aliases."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from lakemill.errors import LakemillError, UsageError
from lakemill.registry.connection import Connection
from lakemill.registry.weights import weights_flaws
from lakemill.storage.home import Home
from lakemill.storage.problems import Depth, Survey
from lakemill.storage.records import DamagedFile

CHAMPION, CHALLENGER = "champion", "challenger"
MODEL_ID_TAG = "lakemill.model_id"  # on a version and on its MLflow run
ERASED_TAG = "erased"  # on a version that has read erased documents: the erasures' ids
CLEARED_TAG = "lakemill.cleared_of"  # erasures that could not check a version, which has since proved clean
WEIGHTS = "data/huggingface"  # where the Hugging Face folder lies inside a version's MLflow model
_STANDING = re.compile(r"\A(Champion|Rolled back|Refused) .{,40}\n\n")  # the first words of every standing
_LONGEST_DESCRIPTION = 5000  # the width of MLflow's column


@dataclass(frozen=True)
class Version:
    number: int
    aliases: tuple[str, ...]
    tags: Mapping[str, str]
    created: datetime
    source: str
    mlflow_run_id: str | None

    @property
    def model_id(self) -> str | None:
        return self.tags.get(MODEL_ID_TAG)

    @property
    def parent(self) -> int | None:
        return int(self.tags["parent_version"]) if "parent_version" in self.tags else None

    @property
    def erasures(self) -> list[str]:
        """The ids of the erasures that affect this version: it has read documents that they removed, or may have."""
        return self.tags.get(ERASED_TAG, "").split()

    @property
    def erased(self) -> bool:
        return bool(self.erasures)

    @property
    def erased_warning(self) -> str | None:
        """What to tell whoever is about to use this version, if an erasure affects it."""
        if not self.erased:
            return None
        return f"Version {self.number} is marked erased (erasure {self.erasures[-1]}): it may recite erased documents."

    @property
    def bits_per_byte(self) -> float | None:
        return float(self.tags["bits_per_byte"]) if "bits_per_byte" in self.tags else None


class Registry:
    def __init__(self, home: Home) -> None:
        self.home, self.name = home, home.config.name
        self.connection = Connection(home)

    def versions(self) -> list[Version]:
        """List the registered versions, newest first."""
        aliases = self._aliases()
        if aliases is None:
            return []
        found: list[Any] = []
        page = None
        with self.connection.client() as client:
            while page is None or page.token:
                page = client.search_model_versions(f"name = '{self.name}'", page_token=page.token if page else None)
                found += page
        return sorted((_version(item, aliases) for item in found), key=lambda version: -version.number)

    def by_alias(self, alias: str) -> Version | None:
        aliases = self._aliases() or {}
        if alias not in aliases:
            return None
        with self.connection.client() as client:
            return _version(client.get_model_version(self.name, str(aliases[alias])), aliases)

    def by_model_id(self, model_id: str) -> Version | None:
        return next(iter(self._versions_of(model_id)), None)

    def _versions_of(self, model_id: str) -> list[Version]:
        """List the versions of one trained model: the one that has an alias first, and otherwise the oldest."""
        found = [version for version in self.versions() if version.model_id == model_id]
        return sorted(found, key=lambda version: (not version.aliases, version.number))

    def resolve(self, ref: str) -> Version:
        """Find the version that a number or an alias names."""
        versions = self.versions()
        for version in versions:
            if ref in (str(version.number), f"v{version.number}", *version.aliases):
                return version
        if not versions:
            raise UsageError(f"{self.name} has no registered model yet. Train one with: lakemill run")
        aliases = sorted(alias for version in versions for alias in version.aliases)
        known = ", ".join([*aliases, *(str(version.number) for version in versions[:10])])
        raise UsageError(f'{self.name} has no version or alias "{ref}". It has: {known}.')

    def add(self, source: str, mlflow_run_id: str | None, tags: Mapping[str, str], description: str) -> Version:
        """Register a version, or return the one that already has the model id in `tags`."""
        about = f"Language models trained by the lakemill pipeline `{self.name}`. Load `@champion`."
        self.connection.find_or_create(
            lambda client: next(iter(client.search_registered_models(f"name = '{self.name}'")), None),
            lambda client: client.create_registered_model(self.name, description=about),
        )
        model_id = tags.get(MODEL_ID_TAG)
        added = self.connection.find_or_create(
            lambda _: self.by_model_id(model_id) if model_id else None,
            lambda client: _version(
                client.create_model_version(
                    self.name, source, mlflow_run_id, tags=dict(tags), description=_shortened(description)
                ),
                {},
            ),
        )
        return (self.only_version(model_id) if model_id else None) or added

    def only_version(self, model_id: str) -> Version | None:
        """Return a model's version, after deleting any double that a request made although it had been given up."""
        found = self._versions_of(model_id)
        for double in found[1:]:
            if not double.aliases and "promoted" not in double.tags:  # otherwise the history refers to it
                with self.connection.client(missing_ok=True) as client:
                    client.delete_model_version(self.name, str(double.number))
        return found[0] if found else None

    def annotate(self, version: int, tags: Mapping[str, str], description: str | None = None) -> None:
        with self.connection.client() as client:
            if description is not None:
                client.update_model_version(self.name, str(version), _shortened(description))
            for key, value in tags.items():
                client.set_model_version_tag(self.name, str(version), key, value)

    def clear_erased(self, version: Version) -> None:
        """Lift the mark from a version that has proved not to have read the erased documents."""
        cleared = dict.fromkeys([*version.tags.get(CLEARED_TAG, "").split(), *version.erasures])
        self.annotate(version.number, {CLEARED_TAG: " ".join(list(cleared)[-100:])})
        self.remove_tag(version.number, ERASED_TAG)

    def remove_tag(self, version: int, key: str) -> None:
        with self.connection.client(missing_ok=True) as client:
            client.delete_model_version_tag(self.name, str(version), key)

    def set_standing(self, version: int, standing: str) -> None:
        """Open a version's description with how it stands now. The versions table shows only its first words."""
        with self.connection.client(missing_ok=True) as client:
            card = _STANDING.sub("", client.get_model_version(self.name, str(version)).description or "")
            client.update_model_version(self.name, str(version), _shortened(f"{standing}.\n\n{card}"))

    def set_alias(self, alias: str, version: int | None) -> None:
        with self.connection.client(missing_ok=version is None) as client:
            if version is None:
                client.delete_registered_model_alias(self.name, alias)
            else:
                client.set_registered_model_alias(self.name, alias, str(version))

    @contextmanager
    def weights(self, version: Version) -> Iterator[Path]:
        """Provide a version's Hugging Face folder on the local disk, for the length of the block."""
        uri = f"{version.source}/{WEIGHTS}"
        if uri.startswith(("file:", "/")):
            yield self._checked(Path(source_path(uri)), version)
            return
        with tempfile.TemporaryDirectory(prefix="lakemill-") as scratch:
            with self.connection.client() as client:
                folder = client.download_artifacts(version.mlflow_run_id or "", f"model/{WEIGHTS}", scratch)
            yield self._checked(Path(folder), version)

    def export(self, version: Version, folder: Path) -> None:
        with self.weights(version) as weights:
            shutil.copytree(weights, folder, dirs_exist_ok=True)

    def _checked(self, folder: Path, version: Version) -> Path:
        if version.model_id and version.source.startswith(("file:", "/", f"{self.home.root}/")) and folder.exists():
            for name, flaw in weights_flaws(Survey(self.home, Depth.FULL), self.home.locate(str(folder)), {}).items():
                raise DamagedFile.at(f"{source_path(version.source)}/{WEIGHTS}/{name}", flaw)
        if not (folder / "config.json").exists():
            raise LakemillError(
                f"Version {version.number} of {self.name} has no Hugging Face folder at {version.source}/{WEIGHTS}. "
                "Restore MLflow's artifacts, or use another version."
            )
        return folder

    def _aliases(self) -> dict[str, int] | None:
        """Map each alias to its version, or return None if the model was never registered."""
        if self.connection.has_no_database:
            if (self.home.pipeline / "models").children():  # or an erasure would find no version to mark
                raise DamagedFile.at(str(self.connection.database), "missing")
            return None
        with self.connection.client() as client:
            found = client.search_registered_models(f"name = '{self.name}'")
            if not found:
                return None
            aliases = client.get_registered_model(self.name).aliases
        return {alias: int(number) for alias, number in aliases.items()}


def source_path(uri: str) -> str:
    """Turn one of MLflow's file URIs into a path. Any other stays as it is."""
    return unquote(urlparse(uri).path) if uri.startswith("file:") else uri


def _version(item: Any, aliases: Mapping[str, int]) -> Version:
    number = int(item.version)
    return Version(
        number=number,
        aliases=tuple(sorted(alias for alias, target in aliases.items() if target == number)),
        tags=dict(item.tags),
        created=datetime.fromtimestamp(item.creation_timestamp / 1000, UTC),
        source=item.source,
        mlflow_run_id=item.run_id,
    )


def _shortened(description: str) -> str:
    ending = "\n\nThe rest is in the run's artifact `model_card.md`."
    fits = len(description) <= _LONGEST_DESCRIPTION
    return description if fits else description[: _LONGEST_DESCRIPTION - len(ending)].rpartition("\n")[0] + ending
