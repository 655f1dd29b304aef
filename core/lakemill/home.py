"""The layout of `home`, where a pipeline keeps everything, and its format version."""

import json
import logging
import os
from dataclasses import dataclass

from lakemill.config import Config
from lakemill.errors import UsageError
from lakemill.leases import Lease
from lakemill.storage import Location, locate

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
DATA_REPORT = "data_report.html"  # in `reports`, and among an MLflow run's artifacts


@dataclass(frozen=True)
class Home:
    """Several pipelines may share one `home`: each has a folder, a catalog namespace and a model of its own."""

    config: Config

    @classmethod
    def open(cls, config: Config, *, create: bool = True) -> "Home":
        home = cls(config)
        marker = home.root / "format.json"
        place = os.path.realpath(config.home) if home.root.is_local else config.home
        try:
            if not marker.exists():
                if not create:
                    return home
                marker.swap(None, json.dumps({"version": FORMAT_VERSION, "location": place}).encode())
            stored = marker.read_json()
            version = int(stored["version"])
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UsageError(
                f"Cannot use {config.home} as home: {error.strerror}. Set home to a folder that you can write to."
            ) from None
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{marker} is not a lakemill format marker. Restore it, or choose another home.") from None
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{config.home} has storage format {version}, and this lakemill knows formats up to {FORMAT_VERSION}. "
                "Upgrade lakemill."
            )
        if stored.get("location", place) != place:
            log.warning(
                "%s was made at %s, and its tables and models still refer to files there.", place, stored["location"]
            )
        return home

    @property
    def root(self) -> Location:
        return self.locate(self.config.home)

    @property
    def pipeline(self) -> Location:
        return self.root / "pipelines" / self.config.name

    @property
    def runs(self) -> Location:
        return self.pipeline / "runs"

    @property
    def stages(self) -> Location:
        return self.pipeline / "stages"

    @property
    def leases(self) -> Location:
        return self.pipeline / "leases"

    @property
    def cache(self) -> Location:
        return self.pipeline / "cache"

    @property
    def reports(self) -> Location:
        return self.pipeline / "reports"

    @property
    def airflow(self) -> Location:
        return self.locate(self.local_state) / "airflow" / self.config.name

    @property
    def warehouse(self) -> Location:
        return self.root / "warehouse"

    @property
    def local_state(self) -> str:
        """The folder for SQLite files, which cannot live in S3."""
        if self.root.is_local:
            return self.root.uri
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return os.path.join(state, "lakemill", self.config.home.removeprefix("s3://"))

    def locate(self, uri: str) -> Location:
        return locate(uri, self.config.s3)

    def lease(self, name: str, purpose: str, *, wait: bool = True) -> Lease:
        return Lease(self.leases / f"{name}.json", purpose, wait=wait)
