"""A checkpoint's manifest and the names of its files. `verify` reads them where training's libraries are absent."""

from lakemill.storage.artifacts import Record
from lakemill_training.parallel.boxes import Box

MANIFEST = "manifest.json"
METRICS = "metrics.jsonl"
LATEST = "latest.json"
DIVERGED = "diverged.json"


class StoredFile(Record):
    name: str
    digest: str
    boxes: dict[str, Box]


class CheckpointManifest(Record):
    step: int
    data_id: str  # DataPlan.content_id
    files: list[StoredFile]
    optimizer: str = "adamw"  # as in `train.optimizer`
    updates: int | None = None  # that the optimizer has made; None for one at each step
