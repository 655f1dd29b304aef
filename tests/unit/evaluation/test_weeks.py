"""The `promote` stage on real, tiny models, week after week."""

import shutil
from unittest import mock

import pytest
import torch

from lakemill.errors import LakemillError
from lakemill.pipeline import garbage
from lakemill.registry.registry import WEIGHTS
from lakemill_serving import loading
from lakemill_serving.evaluation import harness, scoring
from lakemill_serving.evaluation.scores import TaskFailed
from support.gate import Weeks, adapted, bits_per_byte, check, doc_id, failed, general, questions, shouted, write_rows

REFERENCE = general(300, 324)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def weeks(home, tmp_path):
    def make(reference=False, task=False, evaluate=None, **options):
        suites = {
            "reference": [str(tmp_path / "general")] * reference,
            "tasks": [{"name": "case", "path": write_rows(tmp_path / "case.jsonl", questions())}] * task,
        }
        return Weeks(home, tmp_path, evaluate=suites | (evaluate or {}), **options)

    return make


def wrecked():
    model = adapted(0)
    torch.manual_seed(0)
    for weight in model.parameters():
        weight += torch.randn_like(weight)
    return model


def forgotten(share, since=0):
    return bits_per_byte(adapted(share), REFERENCE) / bits_per_byte(adapted(since), REFERENCE) - 1


def test_with_no_champion_the_base_model_is_the_one_to_beat(weeks):
    pipeline = weeks()
    refused = pipeline.week(wrecked())
    assert (refused["promoted"], refused["champion"], failed(refused)[0]) == (False, None, "held-out text")
    assert pipeline.registry.by_alias("challenger").number == 1
    promoted = pipeline.week(adapted(0.1))
    overall = check(promoted, "held-out text")
    assert (promoted["champion"], overall["against"]) == (2, "the base model")
    expected = [bits_per_byte(adapted(share), pipeline.held_out) for share in (0, 0.1)]
    assert [overall["a"], overall["b"]] == pytest.approx(expected, rel=1e-5)
    assert overall["interval"][0] < expected[1] - expected[0] < overall["interval"][1] < 0
    assert [each.partition(":")[0] for each in promoted["unchecked"]] == ["reference text"]
    with pipeline.registry.connection.client() as client:
        card = client.get_model_version(pipeline.registry.name, "2").description
    assert all(f"{score:.4f}" in card for score in expected)


def test_a_first_model_from_scratch_only_has_to_be_no_worse_than_guessing(weeks):
    pipeline = weeks(pretrained=False, reference=True, task=True)
    assert "Worse than guessing" in pipeline.week(wrecked())["reason"]
    untrained = pipeline.week(type(adapted(0))(adapted(0).config))
    assert untrained["champion"] == 2
    assert "Unchecked: reference text, task case." in untrained["reason"]


def test_a_model_that_gains_on_held_out_text_and_forgets_the_reference_is_refused(weeks):
    pipeline = weeks(reference=True)
    assert forgotten(0.03) < 0.05 < forgotten(0.6, since=0.03)
    assert pipeline.week(adapted(0.03))["promoted"]
    verdict = pipeline.week(adapted(0.6))
    assert (verdict["champion"], failed(verdict)) == (1, ["reference text", "reference text against the base model"])
    assert check(verdict, "reference text")["b"] == pytest.approx(bits_per_byte(adapted(0.6), REFERENCE), rel=1e-5)
    assert "gate.max_reference_regression" in verdict["reason"]


def test_the_week_in_which_small_losses_add_up_past_the_limit_is_refused(weeks):
    shares = [0.1, 0.15, 0.2, 0.25]
    limit = (forgotten(0.2) + forgotten(0.25)) / 2
    assert forgotten(0.25, since=0.2) < limit
    pipeline = weeks(reference=True, gate={"max_reference_regression": limit})
    verdicts = [pipeline.week(adapted(share)) for share in shares]
    assert [verdict["champion"] for verdict in verdicts] == [1, 2, 3, 3]
    assert failed(verdicts[-1]) == ["reference text against the base model"]


def test_a_model_that_gets_worse_at_a_task_is_refused(weeks):
    pipeline = weeks(task=True)
    assert pipeline.week(adapted(0.1))["promoted"]
    verdict = pipeline.week(adapted(1))
    assert (verdict["champion"], failed(verdict)) == (1, ["task case", "task case against the base model"])
    assert check(verdict, "task case")["a"] > 0.9 > 0.5 > check(verdict, "task case")["b"]


def test_a_weeks_few_documents_are_checked_although_the_sample_of_their_source_misses_them(weeks):
    old = shouted(0, 60)
    new = max(general(100, 140), key=doc_id)
    pipeline = weeks(held_out=old, evaluate={"max_megabytes_per_source": 0.004})
    pipeline.week(adapted(0.1))
    nothing_new = pipeline.week(adapted(0.2))
    assert "new data: no held-out document is new since version 1" in nothing_new["unchecked"]
    assert "Unchecked: new data" in nothing_new["reason"]
    pipeline.held_out = [*old, new]
    verdict = pipeline.week(adapted(0.6), seen=old)
    assert check(verdict, "held-out text")["a"] == pytest.approx(check(nothing_new, "held-out text")["b"])
    assert failed(verdict) == ["new data"]
    assert check(verdict, "new data")["b"] == pytest.approx(bits_per_byte(adapted(0.6), [new]), rel=1e-5)


def test_a_champion_and_the_base_model_are_scored_only_on_what_is_new(weeks):
    pipeline = weeks(reference=True, task=True, gate={"max_reference_regression": 1})
    pipeline.week(adapted(0.05))
    with mock.patch.object(loading, "load_folder", wraps=loading.load_folder) as load:
        assert pipeline.week(adapted(0.1))["promoted"]
    assert {call.args[1] for call in load.call_args_list} == {f"{pipeline.registry.name} version 2"}

    old, pipeline.held_out = pipeline.held_out, shouted(0, 26)
    with mock.patch.object(scoring, "score_documents", wraps=scoring.score_documents) as score:
        cached = pipeline.week(adapted(0.15), seen=old)
    read = [(call.args[0].version, sorted(each.text for each in call.args[1])) for call in score.call_args_list]
    assert [texts for version, texts in read if version != 3] == [sorted(shouted(24, 26))]
    assert check(cached, "held-out text")["a"] == pytest.approx(bits_per_byte(adapted(0.1), shouted(0, 26)), rel=1e-5)


def test_a_damaged_cache_of_scores_and_a_changed_base_folder_are_scored_again(weeks):
    pipeline = weeks()
    first = pipeline.week(wrecked())
    for file in pipeline.home.scores.walk():
        pipeline.home.locate(file.uri).write_bytes(b"\x1f\x8b cut")
    assert pipeline.week(wrecked())["checks"] == first["checks"]
    adapted(0.5).save_pretrained(pipeline.folder / "base")
    expected = bits_per_byte(adapted(0.5), pipeline.held_out)
    assert check(pipeline.week(wrecked()), "held-out text")["a"] == pytest.approx(expected, rel=1e-5)


def test_a_check_that_could_not_be_computed_refuses_and_is_tried_again(weeks):
    pipeline = weeks(task=True)
    version = pipeline.register(adapted(0.1))
    with mock.patch.object(harness, "run_task", side_effect=TaskFailed("Out of memory.")):
        verdict = pipeline.judge(*version)
    assert (verdict["champion"], failed(verdict), check(verdict, "task case")["b"]) == (None, ["task case"], None)
    assert "task case: it could not be computed" in verdict["unchecked"]
    assert pipeline.judge(*version)["champion"] == 1


def test_a_model_that_computes_nan_fails_every_check(weeks):
    model = adapted(0.1)
    model.lm_head.weight[5] = torch.nan
    verdict = weeks(reference=True, task=True).week(model)
    assert failed(verdict) == ["held-out text", "source docs", "reference text", "task case"]


def test_nothing_is_promoted_while_the_base_model_or_the_versions_files_are_missing(weeks):
    pipeline = weeks()
    version = pipeline.register(adapted(0.1))
    (pipeline.folder / "base").rename(pipeline.folder / "moved")
    with pytest.raises(LakemillError, match="base"):
        pipeline.judge(*version)
    (pipeline.folder / "moved").rename(pipeline.folder / "base")  # the version's own scores are cached by now
    shutil.rmtree(pipeline.folder / "1" / WEIGHTS)
    with pytest.raises(LakemillError, match="no Hugging Face folder"):
        pipeline.judge(*version)
    assert pipeline.registry.by_alias("champion") is None


def test_reference_text_that_a_model_was_trained_on_is_named(weeks):
    pipeline = weeks(reference=True)
    verdict = pipeline.week(adapted(0.02), seen=REFERENCE[:3])
    assert "reference text, in part: 3 of its documents are in the dataset of version 1" in verdict["unchecked"]


def test_the_gate_needs_the_setting_to_promote_a_marked_version_even_with_no_champion(weeks):
    pipeline = weeks(pretrained=False)
    version = pipeline.register(adapted(0.5))
    pipeline.registry.annotate(1, {"erased": "an-erasure"})
    refused = pipeline.judge(*version)
    assert (refused["champion"], "--allow-erased" in refused["reason"]) == (None, True)
    allowed = weeks(pretrained=False, retrain={"allow_erased_parent": True}).judge(*version)
    assert (allowed["champion"], "marked erased" in allowed["reason"]) == (1, True)


def test_gc_frees_the_scores_of_versions_that_it_does_not_keep(weeks):
    pipeline = weeks(pretrained=False, keep={"versions": 1})
    for share in (0.4, 0.6, 0.8):
        pipeline.week(adapted(share))
    with mock.patch.object(garbage, "require_sound"):  # these versions have no shards or tables
        assert garbage.collect(pipeline.home, dry_run=False).kept_versions == [2, 3]
    assert [folder.name[-2:] for folder in pipeline.home.scores.children()] == ["-2", "-3"]
