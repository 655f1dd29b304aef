"""Fetching from the Hugging Face Hub into an empty cache, and what its three callers say when that fails."""

import json
import logging
from unittest.mock import Mock

import httpx
import huggingface_hub.constants
import pytest

from lakemill import hub
from lakemill.config.curation import Tokenizer
from lakemill.errors import LakemillError, UsageError
from lakemill_etl.tokenizing.pretrained import take
from lakemill_training.models.huggingface.origin import Origin
from lakemill_training.planner.vocabulary import vocabulary_size

MODEL = "distilbert/distilgpt2"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_a_pinned_revision_is_read_again_without_the_network(monkeypatch):
    file = hub.fetch(MODEL, "config.json")
    assert json.loads(file.read_bytes())["n_layer"] == 6
    go_offline(monkeypatch)
    assert hub.fetch(MODEL, "config.json", revision=file.parent.name) == file


def test_a_file_that_the_repository_lacks_is_no_failure(monkeypatch):
    response = httpx.Response(404, request=httpx.Request("HEAD", "http://127.0.0.1"))
    absent = huggingface_hub.errors.RemoteEntryNotFoundError("Entry not found", response=response)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=absent))
    assert hub.fetch(MODEL, "config.json") is None
    with pytest.raises(UsageError, match=r"has no tokenizer\.json\. Set tokenizer\.from"):
        take(MODEL, "tokenizer.from")


def test_a_tokenizer_that_was_taken_once_is_never_asked_for_again(monkeypatch):
    files = take(MODEL, "tokenizer.from")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("the Hub was asked"))
    assert take(MODEL, "tokenizer.from") == files
    assert vocabulary_size(Tokenizer.model_validate({"from": MODEL})) == 50257


def test_a_name_that_is_no_repository_is_a_usage_error_that_names_its_key():
    with pytest.raises(UsageError, match=r'model\.from is "a b", which is neither a folder nor a model'):
        Origin.resolve("a b")
    with pytest.raises(UsageError, match=r'tokenizer\.from is "a b", .* did not give it \(Repo id must'):
        take("a b", "tokenizer.from")


def test_without_the_network_training_may_be_retried_and_a_plan_says_what_it_assumed(monkeypatch, caplog):
    go_offline(monkeypatch)
    with pytest.raises(LakemillError, match=r"Cannot download config\.json .* \(LocalEntryNotFoundError\)") as failure:
        Origin.resolve(MODEL)
    assert not isinstance(failure.value, UsageError)
    monkeypatch.setattr(logging.getLogger("lakemill_training"), "propagate", True)
    settings = Tokenizer.model_validate({"from": MODEL})
    assert vocabulary_size(settings) == settings.vocab_size
    assert f"Cannot read the tokenizer {MODEL}" in caplog.text
