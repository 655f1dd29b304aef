"""Reading a pipeline's config from a disk or from S3, and checking it against the stage graph."""

import os
import re
from pathlib import Path
from typing import Any

from lakemill import secrets
from lakemill.config import Config, loading
from lakemill.config.bounded_yaml import MOST_BYTES
from lakemill.config.loading import Overrides
from lakemill.errors import UsageError
from lakemill.pipeline.graph import STAGES
from lakemill.storage import Location, locate
from lakemill.storage.hashing import digest


def load_config(path: str | os.PathLike[str] = "lakemill.yaml", overrides: Overrides = ()) -> Config:
    """Read and validate a config. `overrides` maps dotted keys to values, or lists `dotted.key=YAML` strings."""
    file = locate_config(path)
    return validate(loading.expand(read_values(file, overrides), ""), file)


def file_id(path: str | os.PathLike[str]) -> str:
    """Hash what a config file says, whatever its comments and its secrets."""
    return digest(repr(secrets.hide(read_values(locate_config(path)))))


def locate_config(path: str | os.PathLike[str]) -> Path | Location:
    """Find a config, which may lie in S3. On the command line its URI has been through Path, which drops a slash."""
    uri = re.fullmatch(r"s3://?([^/].*)", os.fspath(path))
    return locate(f"s3://{uri[1]}") if uri else Path(path).absolute()


def read_values(file: Path | Location, overrides: Overrides = ()) -> dict[str, Any]:
    """Return the file's mapping with the overrides applied, and with `${VAR}` unexpanded."""
    try:
        with open(file, "rb") if isinstance(file, Path) else file.open() as stream:
            text = stream.read(MOST_BYTES + 1)  # it may be a data file, named by mistake
    except FileNotFoundError:
        raise UsageError(f"{file} does not exist. Name a config with -c, or write one with: lakemill init .") from None
    except OSError as error:
        raise UsageError(f"Cannot read the config {file}: {error.strerror}. Name a YAML file with -c.") from None
    return loading.parse(text, str(file), overrides)


def validate(values: dict[str, Any], file: Path | Location) -> Config:
    """Check the expanded values of `file`, and resolve their relative paths against its folder."""
    folder = file.parent if isinstance(file, Path) else file.uri.rpartition("/")[0]
    return loading.validate(values, str(file), folder, [stage.name for stage in STAGES])
