"""What the `train` stage pins when a run begins."""

from typing import Any

from lakemill.storage.artifacts import Record
from lakemill_training.models.huggingface.origin import Origin


class Pinned(Record):
    """The inputs that can change while the config and the curated documents stay the same."""

    origin: Origin | None
    origin_id: str | None  # the Hub commit, or the folder's content id
    indexed: dict[str, str]  # each indexed source's content id

    def identity(self) -> dict[str, Any]:
        """Return the content ids that enter the stage's fingerprint."""
        return {name: value for name, value in (("model.from", self.origin_id), ("indexed", self.indexed)) if value}

    def fixed_inputs(self, tokenizer_id: str) -> dict[str, Any]:
        """Return what shapes a model beside its config and its documents. If it changes, retraining does not wait."""
        return {"tokenizer": tokenizer_id, **self.identity()}
