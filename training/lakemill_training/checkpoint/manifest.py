"""A checkpoint's manifest and the names of its files. `verify` reads them where training's libraries are absent."""

from lakemill.storage.artifacts import Record
from lakemill_training.parallel.boxes import Box

MANIFEST = "manifest.json"
METRICS = "metrics.jsonl"
LATEST = "latest.json"


class StoredFile(Record):
    name: str
    digest: str
    boxes: dict[str, Box]


class CheckpointManifest(Record):
    step: int
    data_id: str  # DataPlan.content_id
    files: list[StoredFile]
