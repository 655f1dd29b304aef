"""The statistics of the gate's checks, on made-up scores, against SciPy."""

import math

import numpy as np
import pytest
from scipy.stats import binomtest, bootstrap, ttest_rel

from lakemill.config.evaluation import Gate
from lakemill_serving.evaluation.scores import TaskScores, TextScores
from lakemill_serving.release import checks
from lakemill_serving.release.ranking import gap

FIRST_HALF = np.arange(100) < 50
DIFFICULTY = np.random.default_rng(0).uniform(1, 4, 100)  # documents differ far more than the models do
NOISE = np.random.default_rng(1).normal(0, 1, 100)
NOISE -= NOISE.mean()


def text(bits_per_byte):
    return TextScores(bits_per_byte * 500, np.full(100, 500), np.full(100, 125), np.arange(100))


def overall(challenger):
    return checks.is_better(text(DIFFICULTY), text(challenger), "version 1", Gate())


def task(a, b, higher_is_better=True, tests=1, **gate):
    def scores(values):
        blank = [None] * len(values)
        return TaskScores(
            metrics={}, higher_is_better=higher_is_better, values=values, likelihoods=blank, answers=blank
        )

    return checks.keeps_task("task ours", "acc", scores(a), scores(b), "version 1", Gate(**gate), tests)


def changed(lost, gained, total=100):
    rest = total - lost - gained
    return [1] * lost + [0] * gained + [1] * rest, [0] * lost + [1] * gained + [1] * rest


def test_a_small_steady_gain_is_promoted_because_scores_are_paired():
    challenger = DIFFICULTY - 0.01 + 0.01 * NOISE
    result = overall(challenger)
    expected = bootstrap([challenger - DIFFICULTY], np.mean, confidence_level=0.9, method="percentile", rng=0)
    assert result.passed
    assert result.interval == pytest.approx(tuple(expected.confidence_interval), rel=0.02)


def test_the_same_gain_lost_in_noise_is_refused():
    result = overall(DIFFICULTY - 0.01 + 0.3 * NOISE)
    assert not result.passed
    assert "could be chance" in result.reason


def test_an_equal_model_is_refused():
    assert not overall(DIFFICULTY).passed


@pytest.mark.parametrize(("harm", "passed"), [(1.01, True), (1.03, False)])
def test_a_gain_overall_does_not_excuse_harm_to_one_source(harm, passed):
    challenger = DIFFICULTY * np.where(FIRST_HALF, 0.7, harm)
    pair = (text(each).only(~FIRST_HALF) for each in (DIFFICULTY, challenger))
    result = checks.is_within("source b", *pair, "version 1", Gate(), "max_source_regression")
    assert overall(challenger).passed and result.passed == passed
    assert passed or "3.0% worse on source b" in result.reason


@pytest.mark.parametrize(("ratio", "passed"), [(0.6, True), (1.0, True), (1.02, True), (1.2, False)])
def test_a_first_model_is_refused_only_if_it_is_clearly_worse_than_guessing(ratio, passed):
    guess = 125 * math.log2(4096) / 500
    result = checks.beats_guessing(text(ratio * guess + 0.05 * NOISE), 4096, Gate())
    assert (result.passed, result.a) == (passed, pytest.approx(3))


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_score_that_is_no_number_passes_no_check(broken):
    good, bad = text(DIFFICULTY), text(np.where(FIRST_HALF, 1, broken))
    results = [checks.beats_guessing(bad, 4096, Gate())]
    for pair in ((good, bad), (bad, good)):
        results.append(checks.is_better(*pair, "version 1", Gate()))
        results.append(checks.is_within("reference text", *pair, "version 1", Gate(), "max_reference_regression"))
    assert {(each.passed, each.b, "could not be computed" in each.reason) for each in results} == {(False, None, True)}


def test_a_task_is_refused_exactly_when_mcnemars_test_and_the_limit_both_say_so():
    for lost in range(25):
        for gained in range(12):
            chance = binomtest(lost, lost + gained, alternative="greater").pvalue if lost else 1
            assert task(*changed(lost, gained)).passed == (chance > 0.05), (lost, gained)
    assert [task(*changed(lost, 0, 1000)).passed for lost in (20, 21)] == [True, False]


def test_graded_scores_get_students_paired_interval_in_either_direction():
    a, b = DIFFICULTY / 4, DIFFICULTY / 4 - 0.05 + 0.1 * NOISE
    assert task(a, b).interval == pytest.approx(tuple(ttest_rel(b, a).confidence_interval(0.9)))
    assert [task(a, b).passed, task(b, a).passed] == [False, True]
    assert [task(a, b, False).passed, task(b, a, False).passed] == [True, False]


@pytest.mark.parametrize(("questions", "tasks"), [(20, 1), (100, 1), (500, 1), (2000, 1), (200, 8)])
def test_of_200_pairs_of_equally_good_models_about_one_in_twenty_at_most_is_refused(questions, tasks):
    rng = np.random.default_rng(questions)

    def refused(harm):
        ease = rng.beta(2, 2, (tasks, questions))
        a, b = (rng.random(ease.shape) < chance for chance in (ease, ease - harm))
        return not all(task(*pair, tests=tasks).passed for pair in zip(a, b, strict=True))

    assert sum(refused(0) for _ in range(200)) <= 11
    if questions >= 500:
        assert sum(refused(0.1) for _ in range(50)) >= 45


@pytest.mark.parametrize(("gain", "loss"), [(0, 0.02), (0.05, 0.05), (0.1, 0.3), (0.02, 0.001)])
def test_a_tasks_interval_holds_the_true_change(gain, loss):
    draws = np.random.default_rng(0).choice([1, -1, 0], (400, 60), p=[gain, loss, 1 - gain - loss])
    low, high = np.array([checks.paired_interval(changes, 0.05) for changes in draws]).T
    assert np.mean(low > gain - loss) <= 0.05 >= np.mean(high < gain - loss)


def test_a_rankings_interval_holds_the_true_gap_when_seeds_and_documents_both_vary():
    random, documents, held = np.random.default_rng(0), np.arange(30), 0

    def seeds(level):
        of_documents, ones = random.normal(0, 0.2, 30), np.ones(30)
        return [TextScores(level + of_documents + random.normal(0, 0.1), ones, ones, documents) for _ in range(3)]

    for _ in range(60):
        low, high = gap(seeds(3.0), seeds(3.1), 0.95)
        held += low < 0.1 < high
    assert 50 <= held < 60  # each bound is at 95%
