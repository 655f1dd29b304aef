"""What lets a large model be scored and served, as far as a CPU can show it."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from lakemill.config import Config
from lakemill.errors import UsageError
from lakemill_serving import devices
from lakemill_serving.evaluation.scores import TextScores
from lakemill_serving.loading import LoadedModel, load_model
from lakemill_serving.server import packed
from lakemill_training.models.architecture import design
from lakemill_training.stages import cautions
from support.gate import CONTEXT, adapted, bits_per_byte, general, score_texts
from support.serving import configure, encode, save, serving, tiny_model, tokenizer

GIB = 1 << 30
SEVEN_BILLION = {"layers": 32, "hidden": 4096, "heads": 32}


def test_weights_go_to_as_few_gpus_as_hold_them_and_the_freest_first():
    free = {0: 10 * GIB, 1: 80 * GIB, 2: 70 * GIB, 3: 75 * GIB}
    assert devices.placement("it", 14 * GIB, free) == {"device_map": {"": 1}}
    spread = devices.placement("it", 70 * GIB, free)
    assert (spread["device_map"], set(spread["max_memory"])) == ("balanced", {1, 3})
    with pytest.raises(UsageError, match=r"230.0 GiB of weights.*235.0 GiB that are free on 4 GPU.*evaluate.gpus"):
        devices.placement("it", 230 * GIB, free)


def test_bf16_scores_are_close_to_those_in_fp32(tmp_path):
    loaded, texts = load_model(save(adapted(0), tmp_path), precision="bf16"), general(0, 20)
    found = TextScores.of(texts, score_texts(loaded, texts, CONTEXT)).bits_per_byte
    assert loaded.model.dtype == torch.bfloat16
    assert found == pytest.approx(bits_per_byte(adapted(0), texts), rel=2e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_server_runs_a_model_in_bf16(tmp_path, family):
    folder = save(tiny_model(family), tmp_path / "model")
    ids = torch.tensor([encode("the mill")])
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)(ids).logits[0, -1].argmax()
    with serving(folder, configure(tmp_path, serve={"precision": "bf16"})) as client:
        assert client.service.models.by_name[folder].model.dtype == torch.bfloat16
        assert client.text("the mill", max_tokens=1) == tokenizer().decode(expected)


def test_a_model_that_is_dispatched_over_devices_scores_and_batches_as_a_whole_one(tmp_path):
    """A CPU and a disk stand in for two GPUs: the same hooks move each layer's inputs."""
    folder, texts = save(tiny_model(), tmp_path / "model"), general(0, 3)
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    split = AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "offload")
    assert hasattr(split.model.layers[1], "_hf_hook")
    whole, spread = (score_texts(LoadedModel(each, tokenizer(), "it"), texts, 64) for each in (tiny_model(), split))
    assert spread[0].bits == pytest.approx(whole[0].bits)
    packed.use_packed_attention(split, "it")  # raises unless its logits are those of ordinary attention


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_a_model_is_loaded_in_bf16_and_scores_as_on_the_cpu(tmp_path):
    loaded, texts = load_model(save(adapted(0), tmp_path), device="cuda"), general(0, 20)
    assert (loaded.model.dtype, loaded.model.device.type) == (torch.bfloat16, "cuda")
    found = TextScores.of(texts, score_texts(loaded, texts, CONTEXT)).bits_per_byte
    assert found == pytest.approx(bits_per_byte(adapted(0), texts), rel=2e-3)
    packed.use_packed_attention(loaded.model, "it")


def warnings(shape, **sections):
    values = {"name": "p", "sources": [{"name": "docs", "path": "lake"}]}
    model = design(Config(**values, model=shape).model, vocab=32_000, seq_len=128, eod_id=0)
    return list(cautions.cautions(Config(**values, **sections), model))


def test_prepare_says_when_a_model_cannot_be_scored_where_it_would_be(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(cautions, "gpus_here", list)
    cluster = {"image": "lakemill", "memory_gib": 2}
    assert warnings({}, cluster=cluster) == []
    [warning] = warnings(SEVEN_BILLION, cluster=cluster)
    assert "too large to score" in warning and "this pod, which has no GPU" in warning
    monkeypatch.setattr(cautions, "gpus_here", lambda: [24 * GIB])
    assert warnings(SEVEN_BILLION, cluster=cluster) == []
    monkeypatch.setenv("AWS_BATCH_JOB_ID", "job")
    assert [len(warnings(SEVEN_BILLION, evaluate={"gpus": gpus})) for gpus in (0, 1)] == [1, 0]


@pytest.mark.parametrize(
    ("shape", "lr", "warned"),
    [({}, 3e-3, True), ({}, 1e-4, False), (SEVEN_BILLION, 3e-4, True), (SEVEN_BILLION, 2e-5, False)],
)
def test_prepare_warns_of_a_rate_that_would_wreck_pretrained_weights(shape, lr, warned):
    found = [each for each in warnings(shape, model={"from": "org/base"}, train={"lr": lr}) if "train.lr" in each]
    assert len(found) == warned
    assert not [each for each in warnings(shape, train={"lr": lr}) if "train.lr" in each]
