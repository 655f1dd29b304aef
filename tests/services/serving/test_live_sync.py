"""Real ranks under torchrun push to a real `lakemill serve`, which starts with no champion."""

import logging
import os
import signal
import socket

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from lakemill.storage.artifacts import Trained
from support import training_stage
from support.processes import LAKEMILL, free_port, server, wait_for
from support.serving import TOKEN, Client
from support.training_stage import stage

IDS = list(range(20, 35))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    (folder / "lakemill.yaml").write_text(yaml.safe_dump({"name": "tiny", "sources": [{"name": "d", "path": "lake"}]}))
    environment = os.environ | {"LAKEMILL_SYNC_TOKEN": TOKEN, "OMP_NUM_THREADS": "1"}
    with server([LAKEMILL, "serve", "--port", port], port, folder / "log", cwd=folder, env=environment) as process:
        client = Client(f"http://127.0.0.1:{port}")
        wait_for(lambda: client.http.get("/health").is_success, "the server")
        yield client
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert not any(word in (folder / "log").read_text() for word in (TOKEN, "Traceback"))


@pytest.fixture(autouse=True)
def token_only_from_the_config(monkeypatch):
    monkeypatch.setenv("LAKEMILL_SYNC_TOKEN", "")


def served_logprobs(client):
    """After each of IDS: the log probability of the next one, and the 20 highest."""
    scores = client.complete(IDS, model="preview", max_tokens=0, echo=True, logprobs=20).choices[0].logprobs
    best = [sorted(top.values(), reverse=True)[:20] for top in scores.top_logprobs[1:]]
    return torch.cat([torch.tensor(scores.token_logprobs[1:])[:, None], torch.tensor(best)], 1)


def same_view(logits):
    logprobs = logits[0, :-1].float().log_softmax(-1)
    return torch.cat([logprobs.gather(1, torch.tensor(IDS[1:])[:, None]), logprobs.topk(20).values], 1)


def test_preview_gives_the_logits_of_a_tensor_2_run(client, tmp_path):
    sync = {"url": client.url, "token": TOKEN, "every": 4}
    context = training_stage.context(tmp_path, parallel={"tensor": 2}, train={"steps": 30}, sync=sync)
    trained = stage.run(context).read(Trained)

    assert client.models() == {"preview": "preview:step-30"}
    assert client.metric("weight_pushes_total", result="applied") >= 2
    assert client.http.get("/ready").status_code == 503
    model = AutoModelForCausalLM.from_pretrained(trained.export).requires_grad_(False)
    found = served_logprobs(client)
    torch.testing.assert_close(found, same_view(model(torch.tensor([IDS])).logits), atol=0.05, rtol=0)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    torch.testing.assert_close(found, same_view(model(torch.tensor([IDS])).logits), atol=1e-4, rtol=0)
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_fp8_from_a_pipelined_gpt2_is_close_to_the_trainers_model(client, tmp_path):
    sync = {"url": client.url, "token": TOKEN, "precision": "fp8"}
    model = {"family": "gpt2", "layers": 2, "hidden": 32, "heads": 4}
    trained = stage.run(training_stage.context(tmp_path, model=model, parallel={"pipeline": 2}, sync=sync)).read(
        Trained
    )

    assert client.models() == {"preview": "preview:step-6"}
    expected = same_view(AutoModelForCausalLM.from_pretrained(trained.export)(torch.tensor([IDS])).logits)
    torch.testing.assert_close(served_logprobs(client), expected, atol=0.1, rtol=0)


def test_training_finishes_although_every_push_fails(tmp_path, caplog):
    caplog.set_level(logging.INFO, "lakemill_training")
    with socket.socket() as closed:  # bound, so that nothing else can listen there
        closed.bind(("127.0.0.1", 0))
        sync = {"url": f"http://127.0.0.1:{closed.getsockname()[1]}", "token": TOKEN, "every": 1}
        trained = stage.run(training_stage.context(tmp_path, sync=sync)).read(Trained)
    assert len(training_stage.read_metrics(trained)) == 6
    assert caplog.text.count("Could not push") == 1
