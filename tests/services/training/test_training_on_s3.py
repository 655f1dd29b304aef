"""Training with its shards, checkpoints and export in S3."""

import sys
from pathlib import Path

import boto3
import pytest
from transformers import AutoModelForCausalLM

from lakemill.config.operations import S3
from lakemill.errors import UsageError
from lakemill.storage import locate
from lakemill.storage.artifacts import Trained
from lakemill.storage.home import Home
from lakemill_etl.stages.fit_tokenizer import FitTokenizer
from lakemill_serving.loading import load_model
from support import training_stage
from support.processes import free_port, server
from support.serving import configure, save, tiny_model
from support.training_stage import stage


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    port = free_port()
    with server([Path(sys.executable).with_name("moto_server"), "-H", "127.0.0.1", "-p", port], port, tmp_path / "log"):
        boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}").create_bucket(Bucket="lake")
        yield f"http://127.0.0.1:{port}"


def test_a_run_in_s3_falls_back_from_a_damaged_checkpoint_and_ends_the_same_on_another_layout(tmp_path, endpoint):
    def at(uri):
        return locate(uri, S3(endpoint_url=endpoint))

    with at("s3://lake/shards").writing() as folder:
        ours = training_stage.write_shard(folder / "ours", training_stage.documents(60))
        training_stage.write_shard(folder / "theirs", training_stage.documents(60, seed=2))
        training_stage.byte_tokenizer(folder / "tokenizer")

    def run(**parallel):
        context = training_stage.context(
            tmp_path,
            [ours.model_copy(update={"prefix": "s3://lake/shards/ours"})],
            fitted={"tokenizer": "s3://lake/shards/tokenizer/tokenizer.json", "eod_id": 256, "vocab_size": 257},
            home="s3://lake/home",
            s3={"endpoint_url": endpoint},
            sources=[{"name": "docs", "path": "lake"}, {"name": "old", "indexed": "s3://lake/shards/theirs"}],
            tokenizer={"from": "./tokenizer"},
            parallel=parallel,
        )
        outcome = stage.run(context)
        assert stage.reuse(context, outcome)
        return outcome.read(Trained)

    first = run(tensor=2)
    assert [checkpoint.step for checkpoint in first.checkpoints] == [4, 6]
    at(f"{first.checkpoints[-1].uri}/rank-00001.safetensors").write_bytes(b"damaged")
    second = run(data=2, zero=1)
    assert second.resumed_from == 4 and second.loss == pytest.approx(first.loss, abs=1e-4)
    assert set(second.epochs) == {"docs", "old"} and second.held_out_files[0].startswith("s3://")
    assert AutoModelForCausalLM.from_pretrained(at(second.export).fetch()).num_parameters() == second.parameters


def test_a_pretrained_model_and_a_tokenizer_are_taken_from_s3_as_from_a_disk(tmp_path, endpoint):
    with locate("s3://lake/models/base", S3(endpoint_url=endpoint)).writing() as folder:
        save(tiny_model(), folder)

    def home(**sections):
        return Home(configure(tmp_path / "home", s3={"endpoint_url": endpoint}, **sections))

    on_disk = home(model={"from": save(tiny_model(), tmp_path / "base")})
    in_s3 = home(model={"from": "s3://lake/models/base/"})
    assert stage.pin(in_s3).origin_id == stage.pin(on_disk).origin_id
    tokenizers = [home(tokenizer={"from": f"s3://lake/models/base{rest}"}) for rest in ("", "/tokenizer.json")]
    assert {FitTokenizer().pin(each) for each in (in_s3, *tokenizers)} == {FitTokenizer().pin(on_disk)}
    assert load_model("base", in_s3.config).model.lm_head.weight.equal(tiny_model().lm_head.weight)
    with pytest.raises(UsageError, match=r"s3://lake/models/absent/tokenizer\.json does not exist"):
        FitTokenizer().pin(home(tokenizer={"from": "s3://lake/models/absent"}))
