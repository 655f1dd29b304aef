"""Scoring one model through the cache of scores. The model is loaded only for what the cache lacks."""

import gc
import gzip
import hashlib
import logging
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Self

from pydantic_core import to_json

from lakemill import extras
from lakemill.lineage.erasures import read_erasures
from lakemill.storage import Location
from lakemill.storage.artifacts import GeneratedText
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.records import read_hint
from lakemill.storage.suites import TaskSuite
from lakemill_serving import devices
from lakemill_serving.evaluation.contenders import Contender
from lakemill_serving.evaluation.held_out import Document
from lakemill_serving.evaluation.scores import DocumentScore, TaskScores, TextScores

if TYPE_CHECKING:
    from lakemill_serving.loading import LoadedModel

log = logging.getLogger(__name__)

_VERSION = 2  # raised whenever the same model and suite would get another score
_SAMPLE_TOKENS = 40


class Scorer:
    """Use it in a `with` block, at whose end the model leaves memory. `afresh`, it reads nothing from the cache."""

    def __init__(self, home: Home, contender: Contender, *, afresh: bool = False) -> None:
        self._home, self._contender, self._afresh = home, contender, afresh
        self._device, self._precision = devices.best_device(), home.config.evaluate.precision
        self._erasures = len(read_erasures(home))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.__dict__.pop("loaded", None) and self._device == "cuda":
            gc.collect()  # the next model needs its room

    @cached_property
    def loaded(self) -> "LoadedModel":
        return self._contender.load(device=self._device, precision=self._precision)

    def text(self, documents: Sequence[Document]) -> TextScores:
        """Score documents. Each is cached by its text, so a week's new ones are all that a champion has to read."""
        file, texts = self._file("text", self._contender.window), [document.text for document in documents]
        keys = [
            "chat " * bool(each.transcript) + hashlib.sha256(each.read.encode()).hexdigest()[:32] for each in documents
        ]
        known = read_hint(file, dict[str, DocumentScore]) or {}
        if missing := {
            key: each for key, each in zip(keys, documents, strict=True) if self._afresh or key not in known
        }:
            from lakemill_serving.evaluation.scoring import score_documents

            scores = score_documents(self.loaded, list(missing.values()), self._contender.window)
            known |= dict(zip(missing, scores, strict=True))
            self._write(file, known)
        return TextScores.of(texts, [known[key] for key in keys])

    def task(self, suite: TaskSuite) -> TaskScores:
        extras.require("tasks")
        file = self._file("task", suite.content_id, version("lm_eval"))
        scores = None if self._afresh else read_hint(file, TaskScores)
        if scores is None:
            from lakemill_serving.evaluation.harness import run_task

            scores = run_task(self.loaded, suite)
            if self._contender.erased:
                scores = scores.model_copy(update={"answers": [None] * len(scores.answers)})
            self._write(file, scores)
        return scores

    def samples(self, prompts: Sequence[str]) -> list[GeneratedText]:
        file = self._file("samples", list(prompts))
        samples = None if self._afresh else read_hint(file, list[GeneratedText])
        if samples is None and prompts:
            from lakemill_serving.lakemill_generation import generate

            model, tokenizer = self.loaded.model, self.loaded.tokenizer
            samples = [
                GeneratedText(prompt=prompt, text=generate(model, tokenizer, prompt, _SAMPLE_TOKENS, seed=seed))
                for seed, prompt in enumerate(prompts)
            ]
            if not self._contender.erased:
                self._write(file, samples)
        return samples or []

    def _file(self, kind: str, *identity: object) -> Location:
        dtype = str(devices.dtype_for(self._precision, self._device))
        return self._home.scores / self._contender.key / f"{kind}-{digest([_VERSION, dtype, *identity])}.json.gz"

    def _write(self, file: Location, value: object) -> None:
        """Store scores, unless the home is a copy, or an erasure has emptied the cache since they were begun."""
        if self._home.why_not_writable() or len(read_erasures(self._home)) != self._erasures:
            return
        try:
            file.write_bytes(gzip.compress(to_json(value), 3, mtime=0))
        except PermissionError:
            log.warning("%s cannot be written, so these scores are not kept.", file)
