"""The only place where core imports the other packages. It does so by name, when it first needs one."""

from collections.abc import Collection
from pkgutil import resolve_name
from typing import Any

from lakemill import extras
from lakemill.lineage.documents import DocumentName, SourceAndId
from lakemill.providers.etl import Etl
from lakemill.providers.serving import Serving
from lakemill.providers.training import Training
from lakemill.storage.home import Home


def load_etl() -> Etl:
    extras.require("etl")
    return instance_of("lakemill_etl.provider:EtlProvider")


def load_training() -> Training:
    extras.require("training")
    return instance_of("lakemill_training.provider:TrainingProvider")


def load_serving() -> Serving:
    extras.require("serving")
    return instance_of("lakemill_serving.provider:ServingProvider")


def instance_of(name: str) -> Any:
    """Make an instance of `module:Class`. If a library is missing, say which extra has it."""
    try:
        return resolve_name(name)()
    except ModuleNotFoundError:
        extras.require_for(name)
        raise


def name_documents(
    home: Home, snapshot_id: int | None, wanted: Collection[SourceAndId]
) -> dict[SourceAndId, DocumentName]:
    """Look keys and origins up in the tables. Without the `etl` extra, documents go by their ids alone."""
    return {} if extras.missing("etl") else load_etl().name_documents(home, snapshot_id, wanted)
