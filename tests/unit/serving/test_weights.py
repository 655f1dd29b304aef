"""The payload, the server's checks of it, and the sender."""

import copy
import json
import queue
import socket
import threading

import numpy as np
import pytest
import safetensors.torch
import torch

from lakemill.config.serving import Sync
from lakemill.weight_sync import codec
from lakemill.weight_sync.sender import Sender
from lakemill_training.sync.plan import plan_sync
from support.serving import KEY, TOKEN, configure, greedy, paused, payload, serving, tiny_model, weights_of

NORM, MATRIX = "model.norm.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def client(llama_folder, tmp_path_factory):
    limits = {"api_key": KEY, "max_weights_megabytes": 1}
    with serving(
        llama_folder, configure(tmp_path_factory.mktemp("home"), serve=limits, sync={"token": TOKEN})
    ) as client:
        yield client


def rounded(model):
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    return model


def test_the_payload_is_plain_safetensors_in_bf16():
    stored = safetensors.torch.load(payload(tiny_model()))
    torch.testing.assert_close(stored, {name: each.bfloat16() for name, each in tiny_model().named_parameters()})


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_fp8_rounds_as_torch_does_and_leaves_norms_biases_and_embeddings_alone(family):
    model = tiny_model(family)
    body = payload(model, precision="fp8")
    stored, (decoded, _) = safetensors.torch.load(body), codec.decode(body, codec.digest(body))
    for name, parameter in model.named_parameters():
        if (".h." in name or ".layers." in name) and parameter.ndim == 2:
            scale = parameter.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
            expected = (parameter / scale).to(torch.float8_e4m3fn).float() * scale
            assert stored[name].dtype == torch.float8_e4m3fn
        else:
            expected = parameter.bfloat16().float()
        np.testing.assert_allclose(decoded[name], expected, rtol=1e-6, err_msg=name)


def test_fp8_keeps_rows_of_any_magnitude():
    values = np.array([[0, 0], [1e-30, -2e-30], [3e30, 1e29]], np.float32)
    body = payload(tiny_model(), precision="fp8", tensors={MATRIX: values})
    np.testing.assert_allclose(codec.decode(body, codec.digest(body))[0][MATRIX], values, rtol=2**-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_pushed_weights_are_served_as_preview_and_never_as_the_default(client, llama_folder, family):
    pushed = tiny_model(family, seed=1)
    assert client.push(payload(pushed, step=7)).json()["weights"] == "preview:step-7"
    answer = client.complete(model="preview")
    assert (answer.model, answer.choices[0].text) == ("preview:step-7", greedy(rounded(pushed), "the mill", 16))
    assert client.text() == greedy(tiny_model(), "the mill", 16)
    assert client.models() == {llama_folder: llama_folder, "preview": "preview:step-7"}


def test_a_request_in_flight_finishes_on_the_preview_that_it_began_with(client):
    client.push(payload(tiny_model(seed=1), step=1))
    expected = client.text(model="preview")
    with paused(client, "preview", after=4):
        stream = client.complete(model="preview", stream=True)
        client.push(payload(tiny_model(seed=2), step=2))
    assert "".join(chunk.choices[0].text for chunk in stream) == expected != client.text(model="preview")


def changed(**tensors):
    weights = weights_of(tiny_model()) | tensors
    return payload(tiny_model(), 9, tensors={name: each for name, each in weights.items() if each is not None})


def reconfigured(**changes):
    return payload(tiny_model(), 9, config=tiny_model().config.to_dict() | changes)


def without_a_scale():
    body = payload(tiny_model(), 9, "fp8")
    metadata = json.loads(body[8 : 8 + int.from_bytes(body[:8], "little")])["__metadata__"]
    kept = {name: each for name, each in safetensors.torch.load(body).items() if name != f"{MATRIX}:scale"}
    return safetensors.torch.save(kept, metadata)


REFUSALS = {
    "should be [32]": lambda push: push(changed(**{NORM: np.ones(31)})),
    "is [32, 48]": lambda push: push(changed(**{MATRIX: np.ones((32, 48))})),
    f"{NORM} is missing": lambda push: push(changed(**{NORM: None})),
    "should be absent": lambda push: push(changed(extra=np.ones(3))),
    "NaN": lambda push: push(changed(**{NORM: np.full(32, np.nan)})),
    "checksum": lambda push: push(changed()[:-1] + b"\x01", digest=codec.digest(changed())),
    "not a safetensors file": lambda push: push(changed()[:-10]),
    "metadata": lambda push: push(safetensors.torch.save({NORM: torch.ones(32)})),
    ":scale is missing": lambda push: push(without_a_scale()),
    "model_type": lambda push: push(reconfigured(model_type="other")),
    "too few tensors": lambda push: push(reconfigured(num_hidden_layers=1000)),
    "should be [1000000000, 32]": lambda push: push(reconfigured(vocab_size=10**9)),
    "config or tokenizer": lambda push: push(payload(tiny_model(), tokenizer={})),
    "serve.max_weights_megabytes": lambda push: push(bytes(1_000_001)),
    "sync token is missing or wrong": lambda push: push(changed(), token=KEY),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_bad_weights_are_refused_and_the_old_ones_stay(client, words):
    assert client.push(payload(tiny_model(seed=1), step=3)).is_success
    before = client.text(model="preview", max_tokens=4)
    response = REFUSALS[words](client.push)
    assert response.is_client_error
    assert words in response.json()["error"]["message"]
    assert (client.models()["preview"], client.text(model="preview", max_tokens=4)) == ("preview:step-3", before)


def test_the_sync_token_is_not_an_api_key(client):
    assert client.http.get("/v1/models", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 401


def test_a_server_for_preview_alone_needs_no_config_and_is_ready_after_the_first_push(monkeypatch):
    monkeypatch.setenv("LAKEMILL_SYNC_TOKEN", TOKEN)
    with serving("preview") as client:
        assert client.http.get("/ready").status_code == 503
        client.push(payload(tiny_model(), precision="fp8"))
        assert (client.http.get("/ready").status_code, client.complete().model) == (200, "preview:step-1")


def test_while_a_push_is_slow_offers_return_and_only_the_newest_is_sent(client):
    began, go_on, encoded = threading.Event(), threading.Event(), []

    def encode(step):
        encoded.append(step)
        began.set()
        assert go_on.wait(60)
        return payload(tiny_model(), step)

    sender = Sender(f"{client.url}/", TOKEN, lambda text: None)
    for step in (10, 20, 30, 40):
        sender.offer(step, lambda step=step: encode(step))
        assert began.wait(60)
    assert not sender.flush(0)
    go_on.set()
    assert sender.flush(60)
    assert (encoded, client.models()["preview"]) == ([10, 40], "preview:step-40")


def test_a_server_that_never_answers_holds_up_neither_an_offer_nor_the_end():
    notes = queue.SimpleQueue()
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        sender = Sender(f"http://127.0.0.1:{deaf.getsockname()[1]}", TOKEN, notes.put)
        sender.offer(1, lambda: b"weights")
        with deaf.accept()[0]:
            assert not sender.flush(0.05)
    assert "Could not push step 1" in notes.get(timeout=60)


def test_a_failure_is_reported_once_with_its_cause_and_without_the_token(client):
    with socket.socket() as closed:  # bound, so that nothing else can listen there
        closed.bind(("127.0.0.1", 0))
        nobody = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for url, token, cause in [(nobody, TOKEN, "ConnectError"), (client.url, "a-wrong-token", "missing or wrong")]:
            notes = []
            sender = Sender(url, token, notes.append)
            for step in (1, 2):
                sender.offer(step, lambda: b"weights")
                assert sender.flush(60)
            (note,) = notes
            assert cause in note
            assert token not in note


def test_a_trainer_without_a_token_warns_and_does_not_push(caplog):
    assert plan_sync(Sync(url="http://localhost:8000"), "tokenizer.json") is None
    assert "weight sync is off without a token" in caplog.text
