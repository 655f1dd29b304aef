"""The annotators that give each document its `quality`: the probability that it is good."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from lakemill.errors import LakemillError
from lakemill.storage import Location
from lakemill_etl.curation import rules
from lakemill_etl.curation.annotators.annotator import Annotator, Batch, Columns, Failures
from lakemill_etl.curation.quality.classifier import Classifier
from lakemill_etl.curation.quality.stored import TaughtFilter


@dataclass(eq=False, kw_only=True)
class Scorer(Annotator):
    min_score: float = 0.0
    carried = ("quality",)

    def failures(self, columns: pa.Table) -> Failures:
        return {rules.LOW_QUALITY: columns["quality"].to_numpy() < self.min_score}


@dataclass(eq=False, kw_only=True)
class TaughtScorer(Scorer):
    file: Location  # executors read it, so that its weights do not travel with every task
    filter_id: str

    def identity(self) -> Any:
        return self.filter_id

    def annotate(self, batch: Batch) -> Columns:
        return {"quality": scores(_filter(self.file, self.filter_id), batch)}


@dataclass(eq=False, kw_only=True)
class ClassifierScorer(Scorer):
    classifier: Classifier
    on_demand = True

    def identity(self) -> Any:
        return self.classifier.content_id

    def annotate(self, batch: Batch) -> Columns:
        return {"quality": self.classifier.scores(batch.texts.to_pylist())}


def scores(taught: TaughtFilter, batch: Batch) -> np.ndarray:
    from lakemill_etl.curation.quality.features import mean_weights

    odds = mean_weights(batch.normalized, taught.weights) + taught.bias
    return np.exp(-np.logaddexp(0, -odds))


@lru_cache(maxsize=4)
def _filter(file: Location, content_id: str) -> TaughtFilter:
    if (taught := TaughtFilter.read(file)).content_id != content_id:
        raise LakemillError(f"{file} changed during curation. Run it again.")
    return taught
