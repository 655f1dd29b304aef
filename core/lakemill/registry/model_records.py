"""What went into each registered model. The record outlives the run's own, which `gc` may remove."""

import json
import re
from typing import Any

from lakemill.registry.registry import MODEL_ID_TAG, Registry
from lakemill.storage import Location
from lakemill.storage.artifacts import Curated, Evaluated, InUse, Record, Tokenized, Trained, pretrained_in_use
from lakemill.storage.home import Home
from lakemill.storage.records import read_hint, read_record

_NOT_IN_A_METRIC = re.compile(r"[^\w .-]|^\.")  # MLflow takes a metric's name for a path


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
    config: dict[str, Any] | None = None  # the whole of it, without secrets; the first release kept only `recipe`
    # These two let `repair` register the model again. They are set once it is registered.
    version: int | None = None
    artifacts_id: str | None = None  # names the folder of its files in MLflow: the id of its first run there

    def scores(self) -> dict[str, float]:
        """Return the evaluation as MLflow's metrics."""
        evaluated = self.evaluated
        by_source = {f"bits_per_byte/{source}": value for source, value in evaluated.by_source.items()}
        overall = {"bits_per_byte": evaluated.bits_per_byte, "held_out_loss": evaluated.loss}
        reference = {} if evaluated.reference is None else {"reference_bits_per_byte": evaluated.reference}
        tasks = {
            f"task/{_NOT_IN_A_METRIC.sub('_', task)}/{_NOT_IN_A_METRIC.sub('_', metric)}": value
            for task, metrics in evaluated.tasks.items()
            for metric, value in metrics.items()
        }
        return overall | by_source | reference | tasks | evaluated.head_scores

    def tags(self) -> dict[str, str]:
        """Return the tags that its version is made with."""
        curated = self.curated
        tags = {
            MODEL_ID_TAG: self.model_id,
            "bits_per_byte": repr(self.evaluated.bits_per_byte),
            "iceberg.table": curated.table,
            "iceberg.snapshot_id": curated.snapshot_id,
            "iceberg.raw_snapshot_id": curated.raw_snapshot_id,
            "parent_version": self.parent_version,
            **{
                f"kafka.offsets.{source}": json.dumps(offsets)[:5000]
                for source, offsets in curated.kafka_offsets.items()
            },
        }
        return {key: str(value) for key, value in tags.items() if value is not None}

    def in_use(self) -> InUse:
        results = self.curated.in_use() | self.tokenized.in_use() | self.trained.in_use() | self.evaluated.in_use()
        return results | pretrained_in_use(self.recipe)


def record_file(home: Home, model_id: str | None) -> Location | None:
    """Say where a model's record belongs, or return None for a version that lakemill did not register."""
    return _file(home, model_id) if model_id and model_id.replace("-", "").isalnum() else None


def _file(home: Home, model_id: str) -> Location:
    return home.pipeline / "models" / f"{model_id}.json"


def write_model_record(home: Home, record: ModelRecord) -> None:
    _file(home, record.model_id).write_bytes(record.model_dump_json(indent=1).encode())


def model_record_files(home: Home) -> list[Location]:
    return (home.pipeline / "models").children()


def all_model_records(home: Home) -> list[ModelRecord]:
    """Read every record that is whole, so that one model's damage does not stop work on the others."""
    return [record for file in model_record_files(home) if (record := read_hint(file, ModelRecord))]


def read_model_record(home: Home, model_id: str | None) -> ModelRecord | None:
    """Read a model's record, or return None for a version that was registered by hand, or from another `home`."""
    file = record_file(home, model_id)
    return read_record(file, ModelRecord) if file and file.exists() else None


def whole_model_record(home: Home, model_id: str | None) -> ModelRecord | None:
    """Read a model's record, or return None if it is absent or damaged."""
    file = record_file(home, model_id)
    return read_hint(file, ModelRecord) if file else None


def note_versions(registry: Registry) -> None:
    """Write into each record that lacks it which version the model became."""
    records = {record.model_id: record for record in all_model_records(registry.home) if record.version is None}
    for version in registry.versions() if records else ():
        if record := records.get(version.model_id or ""):
            known = {"version": version.number, "artifacts_id": version.source.rstrip("/").split("/")[-3:][0]}
            write_model_record(registry.home, record.model_copy(update=known))


def records_in_use(home: Home) -> list[ModelRecord]:
    """Read the records of the registered versions and of their ancestors, which may have been deleted from MLflow."""
    stored = {record.model_id: record for record in all_model_records(home)}
    wanted = [version.model_id for version in Registry(home).versions()] if stored else []
    found = []
    while wanted:
        if record := stored.pop(wanted.pop() or "", None):
            found.append(record)
            wanted.append(record.parent_model_id)
    return found


def _variant_file(home: Home, name: str) -> Location | None:
    """Say where the record of a variant's last model belongs, or return None for what is no variant's name."""
    return home.variants / f"{name}.json" if re.fullmatch(r"[\w-]{1,64}", name) else None


def write_variant_record(home: Home, name: str, record: ModelRecord) -> None:
    (home.variants / f"{name}.json").write_bytes(record.model_dump_json(indent=1).encode())


def read_variant_record(home: Home, name: str) -> ModelRecord | None:
    file = _variant_file(home, name)
    return read_hint(file, ModelRecord) if file else None


def variant_records(home: Home) -> dict[str, ModelRecord]:
    names = sorted(file.name.removesuffix(".json") for file in home.variants.children())
    return {name: record for name in names if (record := read_variant_record(home, name))}


def delete_variant_record(home: Home, name: str) -> None:
    (home.variants / f"{name}.json").delete()
