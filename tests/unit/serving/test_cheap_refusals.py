"""Prompts that are far too long, and clients that stop sending, cost the server little."""

import json
import socket
import time
from contextlib import suppress

import httpx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from lakemill_serving.server import completion_protocol
from lakemill_serving.server.lengths import TokenFloor
from support.serving import TOKEN, configure, paused, serving

PATIENCE = 0.5
PIECES = [
    "the",
    " mill",
    " " * 64,
    "=" * 64,
    "e\u0301",
    "\u1112\u1161\u11ab",
    "日本語",
    "▁",
    "\n",
    "<turn>",
    "<0x41>",
    "🙂",
]


def trained(normalizer=None, splitter=None, alphabet=(), fallback=False, added="<turn>"):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=fallback))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    special = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256) if fallback)]
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=special, initial_alphabet=list(alphabet), show_progress=False
    )
    tokenizer.train_from_iterator([piece * 8 for piece in PIECES[:-2]], trainer)
    tokenizer.add_tokens([added])
    tokenizer.encode_special_tokens = True
    return tokenizer, TokenFloor.of(tokenizer)


BYTES = {"splitter": pre_tokenizers.ByteLevel(add_prefix_space=False), "alphabet": pre_tokenizers.ByteLevel.alphabet()}
WITH_A_FLOOR = [
    trained(**BYTES),
    trained(normalizers.NFC(), **BYTES),
    trained(splitter=BYTES["splitter"]),  # it lacks most bytes
    trained(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), fallback=True),
    trained(splitter=pre_tokenizers.Metaspace(split=False), fallback=True),
]
WITHOUT = [
    trained(normalizers.Strip(), **BYTES),
    trained(splitter=pre_tokenizers.Whitespace(), fallback=True),
    trained(splitter=pre_tokenizers.Metaspace()),  # any run of unknown characters is one token
    trained(**BYTES, added=AddedToken("<turn>", lstrip=True)),
]


@given(st.lists(st.tuples(st.sampled_from(PIECES) | st.text(max_size=3), st.integers(1, 200)), max_size=5))
@example([(" " * 64, 200), ("<turn>", 1)])
@example([("🙂", 200)])
@example([("\u1112\u1161\u11ab", 200)])
def test_the_floor_is_never_above_the_tokenizers_own_count(runs):
    text = "".join(piece * times for piece, times in runs)
    for tokenizer, floor in WITH_A_FLOOR + WITHOUT:
        assert floor.fewest_tokens(text) <= len(tokenizer.encode(text, add_special_tokens=False).ids)


def test_the_usual_kinds_of_tokenizer_have_a_floor_that_refuses_a_megabyte():
    assert all(floor.fewest_tokens("the mill " * 110_000) > 8192 for _, floor in WITH_A_FLOOR)


@pytest.fixture(scope="module")
def client(llama_folder, tmp_path_factory):
    settings = {"serve": {"read_timeout_seconds": PATIENCE}, "sync": {"token": TOKEN}}
    with serving(llama_folder, configure(tmp_path_factory.mktemp("home"), **settings)) as client:
        yield client


def test_a_long_prompt_that_fits_is_served_and_one_that_cannot_is_never_tokenized(client, monkeypatch):
    assert client.complete(" grinds" * 630, max_tokens=1).usage.prompt_tokens == 630
    monkeypatch.setattr(completion_protocol, "_token_ids", None)
    for prompt in ("the mill " * 108_000, ["short", "the mill " * 5000]):
        error = client.http.post("/v1/completions", json={"prompt": prompt}).json()["error"]
        assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")


def connect(client, text=""):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(client.url).port), timeout=20)
    connection.sendall(text.encode())
    return connection


def head(length, route="POST /v1/completions", token=TOKEN):
    return f"{route} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n\r\n"


def test_a_stalled_request_is_closed_wherever_it_stalls(client):
    stalls = {
        "": b"",
        "POST /v1/comp": b"",
        head(100) + "{": b"HTTP/1.1 408",
        head(100, "PUT /weights") + "x": b"HTTP/1.1 408",
    }
    connections = [connect(client, text) for text in stalls]
    for connection, answer in zip(connections, stalls.values(), strict=True):
        with connection:
            assert connection.makefile("rb").read()[:12] == answer


@pytest.mark.parametrize(
    "beginning",
    ["GET /health HTTP/1.1\r\nX: ", head(9999), head(9999, "PUT /weights", "wrong"), head(0, "GET /health") + "GET /"],
    ids=["a head", "a body", "a refused body", "a second head"],
)
def test_a_byte_now_and_then_does_not_keep_a_connection(client, beginning):
    with connect(client, beginning) as connection, suppress(ConnectionError):
        for _ in range(200):
            connection.sendall(b"x")
            time.sleep(PATIENCE / 5)
        pytest.fail("the connection is still open")


def test_a_steady_upload_and_a_slow_answer_may_outlast_the_timeout(client):
    body = json.dumps({"prompt": "the mill", "max_tokens": 2}).rjust(10_000)
    with connect(client, head(len(body))) as connection:
        with paused(client):
            for start in range(0, len(body), 1000):
                connection.sendall(body[start : start + 1000].encode())
                time.sleep(PATIENCE / 5)
            time.sleep(1.5 * PATIENCE)
        assert connection.recv(12) == b"HTTP/1.1 200"
