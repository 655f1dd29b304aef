"""Following the aliases of a real MLflow registry."""

import gc
import itertools
import sqlite3
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import openai
import pytest
from safetensors.torch import load, save_file
from typer.testing import CliRunner

from lakemill.cli.main import app
from lakemill.registry.history import ChampionHistory
from lakemill.registry.registry import WEIGHTS
from support.processes import wait_for
from support.serving import configure, greedy, paused, promote, register, serving, tiny_model

NAMES = (f"mill{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def registry(home):
    return register(configure(home, next(NAMES)), tiny_model("llama"), tiny_model("gpt2"))


@pytest.fixture(scope="module")
def texts():
    return {1: greedy(tiny_model("llama"), "the mill", 16), 2: greedy(tiny_model("gpt2"), "the mill", 16)}


@pytest.fixture
def client(registry):
    promote(registry, 1)
    with serving("champion", registry.home.config) as client:
        client.wait_for("champion", f"{registry.name}:1")
        yield client


def test_promotion_and_rollback_under_load_fail_no_request(client, registry, texts):
    done, histories = threading.Event(), [[] for _ in range(4)]

    def keep_asking(history, stream):
        while not done.is_set():
            answer = client.complete(model="champion", stream=stream)
            chunks = list(answer) if stream else [answer]
            ((label, version),) = {(chunk.model, chunk.version) for chunk in chunks}
            assert label == f"{registry.name}:{version}"
            assert "".join(chunk.choices[0].text for chunk in chunks) == texts[version]
            history.append(version)

    def wait_until_all_get(version):
        def arrived():
            return any(each.done() for each in askers) or all(history[-1:] == [version] for history in histories)

        wait_for(arrived, f"version {version}", 60, 0.02)

    with ThreadPoolExecutor(4) as pool:
        askers = [pool.submit(keep_asking, history, n % 2 == 1) for n, history in enumerate(histories)]
        try:
            wait_until_all_get(1)
            promote(registry, 2)
            wait_until_all_get(2)
            with ChampionHistory.locked(registry) as history:
                history.rollback("worse")
            wait_until_all_get(1)
        finally:
            done.set()
    for asker, history in zip(askers, histories, strict=True):
        asker.result()
        assert [version for version, _ in itertools.groupby(history)] == [1, 2, 1]


def test_a_request_in_flight_finishes_on_its_weights_which_are_then_freed(client, registry, texts):
    old = weakref.ref(client.service.models.by_name["champion"])
    gc.disable()  # a busy server may go long without a full collection
    try:
        with paused(client, after=5):
            stream = client.complete(stream=True)
            promote(registry, 2)
            client.wait_for("champion", f"{registry.name}:2")
        chunks = list(stream)
        assert ("".join(chunk.choices[0].text for chunk in chunks), chunks[-1].version) == (texts[1], 1)
        assert client.text() == texts[2]
        wait_for(lambda: old() is None, "the old weights to be freed", 10, 0.02)
    finally:
        gc.enable()


def test_the_challenger_is_served_beside_the_champion_until_it_is_promoted(client, registry, texts):
    registry.set_alias("challenger", 2)
    client.wait_for("challenger", f"{registry.name}:2")
    assert client.text(model="challenger") == client.text(model=f"{registry.name}:2") == texts[2]
    assert client.text(model="champion") == texts[1]
    promote(registry, 2)
    client.wait_for("challenger", None)
    assert client.models() == {"champion": f"{registry.name}:2"}
    assert client.metric("model_info", name="champion", weights=f"{registry.name}:2") == 1
    assert client.metric("model_loads_total", result="loaded") == 2


def test_a_champion_that_does_not_load_leaves_the_old_one_serving_until_it_is_repaired(client, registry, texts):
    file = Path(registry.resolve("2").source, WEIGHTS, "model.safetensors")
    whole = file.read_bytes()
    file.write_bytes(whole[:-100])
    promote(registry, 2)
    wait_for(lambda: client.metric("model_loads_total", result="failed"), "the load to fail", 60, 0.02)
    assert (client.text(), client.http.get("/ready").status_code) == (texts[1], 200)
    file.write_bytes(whole)
    client.wait_for("champion", f"{registry.name}:2")


def test_a_champion_that_lacks_a_tensor_is_not_served_with_a_random_one(client, registry, texts):
    file = Path(registry.resolve("2").source, WEIGHTS, "model.safetensors")
    save_file({name: each for name, each in load(file.read_bytes()).items() if "h.1.mlp.c_fc" not in name}, file)
    promote(registry, 2)
    wait_for(lambda: client.metric("model_loads_total", result="failed"), "the load to fail", 10, 0.02)
    assert client.text() == texts[1]


def test_the_champion_keeps_serving_while_the_registry_is_broken_or_has_none(client, registry, texts, home):
    with closing(sqlite3.connect(home / "mlflow" / "mlflow.db", timeout=60)) as database:
        database.execute("ALTER TABLE registered_models RENAME TO away")
        try:
            wait_for(lambda: client.metric("registry_errors_total") > 1, "the polls to fail", 60, 0.02)
            assert (client.text(), client.http.get("/ready").status_code) == (texts[1], 200)
        finally:
            database.execute("ALTER TABLE away RENAME TO registered_models")
    registry.set_alias("champion", None)
    wait_for(lambda: "champion" in client.service.follower.problems, "a poll", 60, 0.02)
    assert client.text() == texts[1]
    promote(registry, 2)
    client.wait_for("champion", f"{registry.name}:2")


def test_a_server_without_a_champion_is_healthy_and_becomes_ready_with_the_first(registry, texts):
    with serving("champion", registry.home.config) as client:
        assert [client.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        with pytest.raises(openai.InternalServerError, match="No champion is loaded yet"):
            client.complete()
        promote(registry, 2)
        wait_for(lambda: client.http.get("/ready").is_success, "readiness", 60, 0.02)
        assert client.text() == texts[2]


def test_a_version_number_stays_and_any_alias_is_followed(registry, texts):
    registry.set_alias("canary", 1)
    with serving("1", registry.home.config) as fixed, serving("canary", registry.home.config) as following:
        registry.set_alias("canary", 2)
        following.wait_for("canary", f"{registry.name}:2")
        assert (fixed.models(), fixed.text()) == ({"1": f"{registry.name}:1"}, texts[1])


def test_a_version_that_is_marked_erased_while_it_is_served_is_shown_so(client, registry, caplog):
    assert client.http.get("/v1/models/champion").json()["erased"] is False
    registry.annotate(1, {"erased": "an-erasure"})
    wait_for(lambda: client.http.get("/v1/models/champion").json()["erased"], "the mark", 30, 0.02)
    with serving("1", registry.home.config) as fixed:
        assert fixed.http.get("/v1/models").json()["data"][0]["erased"] is True
    assert caplog.text.count("Version 1 is marked erased") == 2  # once for each server


def test_a_served_version_answers_to_its_number(client, texts):
    request = {"prompt": "the mill", "max_tokens": 16, "temperature": 0}
    assert client.openai.completions.create(model="1", **request).choices[0].text == texts[1]
    with pytest.raises(openai.NotFoundError):
        client.openai.completions.create(model="2", **request)


@pytest.mark.parametrize("section", ["mlflow: {tracking_uri: '${UNSET}'}", "serve: {api_key: '${UNSET}'}"])
def test_a_folder_is_served_beside_a_config_that_does_not_load_unless_that_configures_the_server(
    section, tmp_path, monkeypatch
):
    (tmp_path / "lakemill.yaml").write_text(f"name: p\nsources: [{{name: s, path: x}}]\n{section}")
    monkeypatch.chdir(tmp_path)
    with mock.patch("lakemill_serving.server.running.serve") as started:
        result = CliRunner().invoke(app, ["serve", "--model", "./folder"])
    if section.startswith("serve"):
        assert "UNSET" in str(result.exception) and not started.called
    else:
        started.assert_called_once_with("./folder", None, "127.0.0.1", 8000)
