"""What went into each registered model. The record outlives the run's own, which `gc` may remove."""

from typing import Any

from lakemill.artifacts import Curated, Evaluated, Record, Tokenized, Trained
from lakemill.home import Home
from lakemill.storage import Location


class ModelRecord(Record):
    model_id: str  # the content id of the `train` result; a tag on the MLflow run and version
    run_id: str
    lakemill_version: str
    recipe: dict[str, Any]
    fixed_inputs: dict[str, Any]
    parent_version: int | None
    parent_model_id: str | None
    curated: Curated
    tokenized: Tokenized
    trained: Trained
    evaluated: Evaluated


def _file(home: Home, model_id: str) -> Location:
    return home.pipeline / "models" / f"{model_id}.json"


def write_model_record(home: Home, record: ModelRecord) -> None:
    _file(home, record.model_id).write_bytes(record.model_dump_json(indent=1).encode())


def all_model_records(home: Home) -> list[ModelRecord]:
    return [ModelRecord.model_validate_json(file.read_bytes()) for file in (home.pipeline / "models").children()]


def read_model_record(home: Home, model_id: str | None) -> ModelRecord | None:
    """None for a version that was registered by hand, or from another `home`."""
    if not model_id or not model_id.replace("-", "").isalnum() or not _file(home, model_id).exists():
        return None
    return ModelRecord.model_validate_json(_file(home, model_id).read_bytes())
