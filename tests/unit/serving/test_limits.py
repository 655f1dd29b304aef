"""Keys, limits and bad input."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from typer.testing import CliRunner

from lakemill import UsageError, secrets
from lakemill.cli.main import app
from lakemill.config.serving import Serve, serve_settings
from lakemill_serving.server import running
from support.processes import wait_for
from support.serving import CONTEXT, KEY, TOKEN, Client, configure, paused, payload, serving, tiny_model

LIMITS = {"max_batch": 1, "max_queue": 1, "max_tokens": 500, "max_prompt_tokens": 600, "max_body_megabytes": 0.01}
ENDLESS = {"prompt": "a", "max_tokens": 500, "logit_bias": {"0": -100}}


@pytest.fixture(scope="module")
def client(llama_folder, tmp_path_factory):
    with serving(llama_folder, configure(tmp_path_factory.mktemp("home"), serve=LIMITS | {"api_key": KEY})) as client:
        yield client


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"max_tokens": 501}, "max_tokens", "limit of 500 (serve.max_tokens)"),
        ({"max_tokens": -1}, "max_tokens", "greater than or equal to 0"),
        ({"max_tokens": True}, "max_tokens", "integer"),
        ({"prompt": "0" * 601}, "prompt", "601 tokens; this server's limit is 600"),
        ({"prompt": "0" * 6000}, "prompt", "6,000 tokens"),
        ({"prompt": "0" * 600, "max_tokens": 41}, "max_tokens", f"context length is {CONTEXT} tokens"),
        ({"prompt": [1, 10**30]}, "prompt", "token ids from 0 to"),
        ({"prompt": [-1]}, "prompt", "token ids from 0 to"),
        ({"prompt": {"text": "a"}}, "prompt", "should be a string"),
        ({"prompt": ["a", "b", "c"]}, "n", "room for 2"),
        ({"n": 10**12}, "n", "room for 2"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"top_p": 1.5}, "top_p", "less than or equal to 1"),
        ({"stop": [1]}, "stop", "should be a string"),
        ({"logit_bias": {"9999": 1}}, "logit_bias", "token ids from 0 to"),
        ({"logprobs": 21}, "logprobs", "20"),
        ({"suffix": "end"}, "suffix", "not supported"),
        ({"best_of": 2}, "best_of", "not supported"),
        ({"max_token": 3}, "max_token", "Unknown parameter"),
        ({"prompt": "\ud800"}, None, "JSON object"),
        ([], None, "JSON object"),
        (b"{", None, "JSON object"),
        (b'{"prompt": "\xff"}', None, "JSON object"),
        (b'{"prompt": ' + b"[" * 5000, None, "JSON object"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_wrong_request_gets_an_openai_error_that_names_the_parameter(client, body, param, words):
    response = client.http.post("/v1/completions", content=body if isinstance(body, bytes) else json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert words in error["message"]


def test_an_unknown_model_or_route_says_what_there_is(client, llama_folder):
    with pytest.raises(openai.NotFoundError, match=f"This server has: {llama_folder}"):
        client.complete(model="gpt-4")
    with pytest.raises(openai.NotFoundError, match="Use POST /v1/chat/completions"):
        client.openai.embeddings.create(model="any", input="a")


def send(client, body, length=None):
    """A request on a bare socket, whose end the test decides."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(client.url).port), timeout=60)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return connection


def test_a_large_body_is_refused_before_it_is_read_or_as_soon_as_it_is_too_long(client):
    with send(client, "{", length=10**9) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunked = client.http.post("/v1/completions", content=(b" " * 1000 for _ in range(11)))
    assert (chunked.status_code, chunked.json()["error"]["code"]) == (413, "body_too_large")


def test_a_full_queue_refuses_at_once_and_serves_those_that_it_took(client):
    with ThreadPoolExecutor(2) as pool:
        with paused(client):
            taken = [pool.submit(client.text) for _ in range(2)]
            client.wait_for_total(2)
            with pytest.raises(openai.RateLimitError, match="queue is full") as refusal:
                client.text()
        assert refusal.value.response.headers["retry-after"] == "1"
        assert taken[0].result() == taken[1].result() == client.text()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_slot_and_its_place_in_the_queue(client, stream):
    left, tokens = client.metric("requests_total", status="499"), client.metric("completion_tokens_total")
    with paused(client, after=2):
        connections = [send(client, json.dumps(ENDLESS | {"stream": stream})) for _ in range(2)]
        client.wait_for_load(1, waiting=1)
        for connection in connections:
            connection.close()
        wait_for(lambda: client.metric("requests_total", status="499") == left + 2, "the disconnects", 60, 0.01)
    client.wait_for_load(0)
    assert client.metric("completion_tokens_total") - tokens <= 3


def test_the_api_key_guards_everything_but_the_probes_and_the_empty_page(client):
    with pytest.raises(openai.AuthenticationError):
        Client(client.url, "another-key").complete()
    paths = ["/v1/models", "/v1/models/champion", "/metrics", "/health", "/ready", "/"]
    with httpx.Client(base_url=client.url) as stranger:
        assert [stranger.get(path).status_code for path in paths] == [401, 401, 401, 200, 200, 200]


def test_weight_sync_is_off_without_a_token(client):
    for token in (KEY, "None"):
        assert client.push(payload(tiny_model()), token).json()["error"]["code"] == "sync_is_off"
    assert "preview" not in client.models()


def test_without_a_key_another_sites_page_cannot_use_the_server(llama_folder):
    with serving(llama_folder) as client:
        headers = [
            {},
            {"Origin": client.url},
            {"Origin": "http://site.test"},
            {"Origin": "null"},
            {"Host": "site.test"},
        ]
        statuses = [client.http.post("/v1/completions", json={}, headers=each).status_code for each in headers]
    assert statuses == [200, 200, 403, 403, 403]


@pytest.mark.parametrize(
    ("arguments", "environment", "words"),
    [
        (["--host", "0.0.0.0"], {}, "needs an API key"),
        (["--host", ""], {"LAKEMILL_SERVE_API_KEY": ""}, "needs an API key"),
        (["--set", "serve.api_key=a-long-secret"], {}, "Export LAKEMILL_SERVE_API_KEY"),
        (["--set", "sync={token: a-long-secret}"], {}, "Export LAKEMILL_SYNC_TOKEN"),
        (["--set", "serve.max_tokens=9"], {}, "lakemill.yaml does not exist"),
        ([], {"LAKEMILL_SERVE_MAX_BATCH": "many"}, "LAKEMILL_SERVE_MAX_BATCH should be a valid integer"),
        ([], {"LAKEMILL_SYNC_TOKEN": "short"}, "LAKEMILL_SYNC_TOKEN should be at least 8"),
        ([], {"LAKEMILL_SERVE_API_KEY": KEY, "LAKEMILL_SYNC_TOKEN": KEY}, "Use two secrets"),
        (["--model", "preview"], {}, "Set LAKEMILL_SYNC_TOKEN"),
        ([], {}, "not a model folder"),
    ],
)
def test_a_wrong_call_is_refused_with_its_remedy(arguments, environment, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loopback = running.bind
    monkeypatch.setattr(running, "bind", lambda host, port: loopback("127.0.0.1", 0))  # even if a guard should break
    error = CliRunner().invoke(app, ["serve", "--model", "./nothing", *arguments], env=environment).exception
    assert isinstance(error, UsageError)
    assert words in str(error)
    assert "a-long-secret" not in str(error)


def test_a_port_in_use_is_refused(client):
    with pytest.raises(UsageError, match=r"already in use\. Use another --port"):
        running.bind("127.0.0.1", httpx.URL(client.url).port)


def test_the_environment_fills_in_what_the_config_leaves_unset(monkeypatch):
    for key, value in {"MAX_BATCH": "3", "MAX_QUEUE": "4", "API_KEY": f"{KEY}\n"}.items():
        monkeypatch.setenv(f"LAKEMILL_SERVE_{key}", value)
    assert serve_settings(Serve(max_batch=16, api_key=None)) == Serve(max_batch=16, max_queue=4, api_key=KEY)


def test_secrets_are_hidden_and_nothing_here_changes_the_recipe(tmp_path):
    config = configure(tmp_path, serve={"api_key": KEY}, sync={"token": TOKEN, "url": "http://localhost", "every": 3})
    hidden = secrets.hide(config.plain())
    assert not any(secret in shown for secret in (KEY, TOKEN) for shown in (json.dumps(hidden), repr(config)))
    assert hidden["serve"]["max_tokens"] == 2048
    assert config.recipe() == configure(tmp_path).recipe()
