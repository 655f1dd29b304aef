"""A Hugging Face model for sequence classification as the quality filter. It runs on the executors' CPUs."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from lakemill import extras, hub
from lakemill.config.quality import Quality
from lakemill.errors import UsageError
from lakemill.storage import Location
from lakemill.storage.hashing import digest, file_digest
from lakemill.storage.home import Home

_GOOD_LABELS = ("good", "high", "hq", "high_quality", "keep", "positive", "label_1", "1")
_HIGHEST_GRADE = 5  # of a model that predicts a number, as FineWeb-Edu's does
_MOST_TOKENS, _MOST_CHARACTERS = 512, 10_000


@dataclass(frozen=True)
class Classifier:
    place: Location | str  # a folder, or a Hub id
    revision: str  # the Hub's commit, or a hash of the folder's files
    label: int | None  # the output that means good, if there are several

    @classmethod
    def find(cls, home: Home, settings: Quality, key: str) -> Self:
        """Check the model without loading it. `key` names its section of the config."""
        assert settings.model
        extras.require("serving")
        place: Location | str = settings.model
        try:
            if settings.model.startswith(("/", "s3://")):
                place = home.locate(settings.model)
                folder = place.fetch()
                files = sorted(file for file in folder.iterdir() if file.is_file())
                revision = digest([[file.name, file_digest(file)] for file in files])
            else:  # from the cache if it is there, so that a new upload moves no verdict
                folder = (hub.fetch(settings.model, "config.json", cache_first=True) or Path("/absent/")).parent
                revision = folder.name
            config = dict(json.loads((folder / "config.json").read_bytes()))
        except (hub.HubError, OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"{key}.model is {settings.model}, which has no config.json that can be read ({error}). Name a "
                "folder that transformers saved, or a Hugging Face id; a gated model needs HF_TOKEN."
            ) from None
        if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
            raise UsageError(
                f"{key}.model is {settings.model}, which is no model for sequence classification. Name one."
            )
        return cls(place, revision, _good_label(config, settings, key))

    @property
    def content_id(self) -> str:
        return digest([self.revision, self.label])

    def scores(self, texts: list[str]) -> np.ndarray:
        """Score each text by its beginning, and by itself: padding would make a score depend on its neighbours."""
        import torch

        tokenizer, model = _loaded(self.place, self.revision)
        limit = min(
            tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", _MOST_TOKENS), _MOST_TOKENS
        )
        with torch.inference_mode():
            inputs = (
                tokenizer(t[:_MOST_CHARACTERS], truncation=True, max_length=limit, return_tensors="pt") for t in texts
            )
            outputs = [model(**each).logits if each["input_ids"].numel() else None for each in inputs]
        unreadable = torch.full((1, model.config.num_labels), torch.nan)
        logits = torch.cat([unreadable if each is None else each for each in outputs]).double()
        if self.label is None:
            is_grade = model.config.problem_type == "regression"
            scores = (logits[:, 0] / _HIGHEST_GRADE).clamp(0, 1) if is_grade else logits[:, 0].sigmoid()
        elif model.config.problem_type == "multi_label_classification":
            scores = logits[:, self.label].sigmoid()
        else:
            scores = logits.softmax(1)[:, self.label]
        return scores.nan_to_num(0).numpy()


def _good_label(config: dict[str, Any], settings: Quality, key: str) -> int | None:
    names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
    if len(names) == 1:
        return None
    numbers = {str(name).lower(): int(number) for number, name in names.items()}
    likely = [name for name in _GOOD_LABELS if len(names) == 2 or not name[-1].isdigit()]
    for name in [settings.label.lower()] if settings.label else likely:
        if name in numbers:
            return numbers[name]
    raise UsageError(
        f"The labels of {settings.model} are {', '.join(map(str, names.values()))}. "
        f"Set {key}.label to the one that means good."
    )


@lru_cache(maxsize=2)
def _loaded(place: Location | str, revision: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer
    from transformers.utils import logging

    torch.set_num_threads(1)  # Spark runs a task on each core already
    logging.disable_progress_bar()
    name, commit = (place, revision) if isinstance(place, str) else (str(place.fetch()), "main")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, revision=commit)
        model = AutoModelForSequenceClassification.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True, dtype=torch.float32, revision=commit
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load the quality model {place} ({cause}). It needs a tokenizer and safetensors weights, and no "
            "code of its own."
        ) from None
    return tokenizer, model.eval()
