"""Ranking an experiment's variants by their bits per byte on the same documents."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean, variance

import numpy as np
from scipy.special import stdtrit

from lakemill.providers.serving import Entrant
from lakemill.registry.model_records import ModelRecord
from lakemill.storage.home import Home
from lakemill.storage.suites import Suites
from lakemill.storage.verdicts import Ranked, Ranking
from lakemill_serving.evaluation.contenders import of_variant
from lakemill_serving.evaluation.held_out import HeldOut
from lakemill_serving.evaluation.scorer import Scorer
from lakemill_serving.evaluation.scores import TextScores
from lakemill_serving.release.checks import bootstrap_interval


def rank(home: Home, suites: Suites, entrants: Sequence[Entrant]) -> Ranking:
    # An `indexed` source is split by training, and the smallest share is the one that all have held out.
    least = min((each.models[0] for each in entrants), key=lambda model: model.recipe["curate"]["validation_fraction"])
    documents = HeldOut.sample(home, [*least.curated.held_out_files, *least.trained.held_out_files]).documents

    def scored(name: str, model: ModelRecord) -> TextScores:
        with Scorer(home, of_variant(home, name, model)) as scorer:  # `evaluate` has filled its cache
            return scorer.text(documents)

    scores = {each.name: [scored(each.name, model) for model in each.models] for each in entrants}
    ordered = sorted(entrants, key=lambda each: _averaged(scores[each.name]).bits_per_byte)
    best, confidence, rows = scores[ordered[0].name], home.config.gate.confidence, []
    for each in ordered:
        own, evaluated = scores[each.name], [model.evaluated for model in each.models]
        references = [one.reference for one in evaluated if one.reference is not None]
        rows.append(
            Ranked(
                name=each.name,
                set=each.values,
                bits_per_byte=_averaged(own).bits_per_byte,
                behind_best=None if own is best else gap(best, own, confidence),
                by_seed=[one.bits_per_byte for one in own],
                reference=mean(references) if references else None,
                tasks={
                    task.name: mean(one.tasks[task.name][task.metric] for one in evaluated) for task in suites.tasks
                },
                export=each.models[0].trained.export,
            )
        )
    return Ranking(variants=rows, documents=len(documents), confidence=confidence)


def gap(a: Sequence[TextScores], b: Sequence[TextScores], confidence: float) -> tuple[float, float]:
    """Bound B's bits per byte less A's, given the scores of each seed.

    The choice of documents gives the gate's paired bootstrap, and the seeds give Student's interval. The two are
    independent, so their margins add as squares.
    """
    first, second = _averaged(a), _averaged(b)
    change, seeds, margin = second.bits_per_byte - first.bits_per_byte, len(a), 0.0
    low, high = bootstrap_interval(first, second, confidence)
    if seeds > 1:
        spread = sum(variance(one.bits_per_byte for one in side) for side in (a, b))
        margin = float(stdtrit(2 * seeds - 2, confidence)) * math.sqrt(spread / seeds)
    return change - math.hypot(change - low, margin), change + math.hypot(high - change, margin)


def _averaged(seeds: Sequence[TextScores]) -> TextScores:
    return replace(seeds[0], bits=np.mean([each.bits for each in seeds], axis=0))
