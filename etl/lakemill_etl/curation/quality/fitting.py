"""Fitting the filter with scikit-learn: logistic regression, checked and calibrated by cross-validation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from lakemill.config.quality import FEWEST_EXAMPLES
from lakemill_etl.curation.quality.features import features
from lakemill_etl.curation.quality.stored import FEATURES, Lesson, TaughtFilter
from lakemill_etl.curation.text.characters import Texts, in_batches

_SEED, _FOLDS = 0, 5
_SCALE, _STRENGTH = 30.0, 30.0  # shares of n-grams are multiplied by the first, to lengths near 1; the second is C
_UNLIKE_GOOD = 0.05  # a document of the lake counts as bad if it scores below all but this share of the good examples


@dataclass(frozen=True)
class _Fit:
    weights: np.ndarray
    bias: float
    unseen: np.ndarray  # each example's log odds under a model that was fitted without it


def teach(good: Mapping[str, str], bad: Mapping[str, str], *, against_lake: bool) -> TaughtFilter:
    """Fit a filter to texts by doc_id. With `against_lake`, the `bad` ones are a sample in which many may be good."""
    doc_ids = [*sorted(good), *sorted(bad)]
    shares, used = _shares([good.get(each) or bad[each] for each in doc_ids])
    labels = np.arange(len(doc_ids)) < len(good)
    fit = _fit(shares, labels)
    accuracy = balanced_accuracy_score(labels, fit.unseen > 0)
    if against_lake:
        # Fitted against all of the sample, it would learn that the lake's good documents are bad too.
        chosen = labels | (fit.unseen < np.quantile(fit.unseen[labels], _UNLIKE_GOOD))
        chosen[len(good) + np.argsort(fit.unseen[~labels], kind="stable")[:FEWEST_EXAMPLES]] = True
        fit = _fit(shares[chosen], labels[chosen])
        # However like the examples the lake is, nearly all text that is as good as they are must reach a score of 0.5.
        fit = replace(fit, bias=fit.bias - min(float(np.quantile(fit.unseen[: len(good)], _UNLIKE_GOOD)), 0))
    weights = np.zeros(FEATURES, np.float32)
    weights[used] = fit.weights * _SCALE
    lesson = Lesson(good=len(good), bad=len(bad), against_lake=against_lake, accuracy=round(accuracy, 4))
    return TaughtFilter(weights, fit.bias, lesson, doc_ids)


def _shares(texts: list[str]) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Tabulate each n-gram's share of each text, over only the n-grams that occur, and return their numbers too."""
    blocks = []
    for batch in in_batches(pa.array(texts, pa.large_string())):
        found, offsets = features(Texts.of(batch).normalized())
        counts = np.diff(offsets)
        block = sparse.csr_matrix(
            (np.repeat(_SCALE / np.maximum(counts, 1), counts), found, offsets), (len(batch), FEATURES)
        )
        block.sum_duplicates()
        blocks.append(block)
    shares = sparse.vstack(blocks, "csr")
    used = np.flatnonzero(np.bincount(shares.indices, minlength=FEATURES))
    return shares[:, used], used


def _fit(shares: sparse.csr_matrix, labels: np.ndarray) -> _Fit:
    model = LogisticRegression(C=_STRENGTH, class_weight="balanced", solver="liblinear", tol=0.01, random_state=_SEED)
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=_SEED)
    margins = cross_val_predict(model, shares, labels, cv=folds, method="decision_function")
    model.fit(shares, labels)
    # Platt's scaling: margins on unseen examples say how far a margin can be trusted.
    spread = float(margins.std()) or 1.0
    platt = LogisticRegression(class_weight="balanced").fit(margins[:, None] / spread, labels)
    slope, shift = float(platt.coef_[0, 0]) / spread, float(platt.intercept_[0])
    if slope <= 0:  # it has learned nothing, and must not rank the good examples last
        slope, shift = 1.0, 0.0
    return _Fit(model.coef_[0] * slope, float(model.intercept_[0]) * slope + shift, margins * slope + shift)
