import json

import pytest

from lakemill import UsageError, load_config, secrets
from lakemill.home import Home
from lakemill.starter import write_starter_config

MINIMAL = "name: p\nsources: [{name: docs, path: lake/}]\n"


@pytest.fixture
def load(tmp_path):
    def load(text=MINIMAL, *overrides, encoding="utf-8"):
        (tmp_path / "lakemill.yaml").write_text(text, encoding=encoding)
        return load_config(tmp_path / "lakemill.yaml", overrides)

    return load


def test_paths_resolve_against_the_file_and_not_the_working_directory(load, tmp_path):
    config = load(MINIMAL + "mlflow: {tracking_uri: 'sqlite:///runs.db'}")
    assert config.home == f"{tmp_path}/.lakemill"
    assert config.sources[0].path == f"{tmp_path}/lake"
    assert config.mlflow.tracking_uri == f"sqlite:///{tmp_path}/runs.db"


def test_overrides_are_yaml_and_reach_into_lists(load):
    config = load(MINIMAL, "train.lr=1e-4", "sources[0].weight=2", "sources.0.id_field=id", "gate={confidence: 0.9}")
    assert (config.train.lr, config.gate.confidence) == (1e-4, 0.9)
    assert (config.sources[0].weight, config.sources[0].id_field) == (2, "id")


def test_a_variable_is_a_value_and_never_yaml(load, monkeypatch):
    monkeypatch.setenv("FIELD", "a: [b")
    config = load(MINIMAL, "sources[0].text_field=${FIELD}", "sources[0].id_field=$${FIELD}")
    assert (config.sources[0].text_field, config.sources[0].id_field) == ("a: [b", "${FIELD}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(load, encoding):
    assert load(MINIMAL.replace("\n", "\r\n") + "train:\r\n", encoding=encoding) == load()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("trian: {}", 'Did you mean "train"'),
        ("train: {step: 3}", 'Did you mean "train.steps"'),
        ("seq_len: 3", 'Did you mean "train.seq_len"'),
        ("train: {steps: 0}", "train.steps is 0, but should be greater"),
        ("train: {steps: yes}", "train.steps is True, but should be a number"),
        ("train: {lr: .nan}", "train.lr is nan"),
        ("train: 5", "train should be a section"),
        ("name: q", 'line 3: "name" is set twice'),
        ("train: {steps: [}", "line 3"),
        ("home: ${NO_SUCH_VARIABLE}", "home uses .{NO_SUCH_VARIABLE}"),
        ("home: gs://bucket", "should be a local path or s3://"),
        ("retrain: {schedule: '0 3 * *'}", "five fields"),
        ("retrain: {schedule: '61 3 * * *'}", "cron expression"),
        ("retrain: {schedule: '0 3 31 2 *'}", "retrain.schedule is"),
        ("mlflow: {tracking_uri: ./mlruns}", "should be a server or a database"),
        ("airflow: {timeout_hours: {trian: 1}}", "should be one of the stages"),
    ],
)
def test_a_wrong_config_names_the_key_and_the_remedy(load, extra, message):
    with pytest.raises(UsageError, match=message):
        load(MINIMAL + extra)


@pytest.mark.parametrize("name", ["../up", "a b", "a'b", ""])
def test_a_name_cannot_leave_home_or_break_a_query(load, name):
    with pytest.raises(UsageError, match="letters, digits"):
        load(MINIMAL, f"name={json.dumps(name)}")


def test_secrets_are_hidden_and_come_back_from_the_live_config(load):
    values = load(
        "name: p\n"
        "sources: [{name: k, kafka: {bootstrap_servers: b, topic: t, client: {sasl_plain_password: hunter-1}}}]\n"
        "mlflow: {tracking_uri: 'postgresql://me:hunter-2@db/mlflow'}\n"
        "airflow: {password: hunter-3, failure_webhook: 'https://chat.example/hunter-4'}\n"
    ).plain()
    hidden = secrets.hide(values)
    assert "hunter" not in json.dumps(hidden)
    assert hidden["tokenizer"] == values["tokenizer"]
    assert secrets.restore(hidden, values) == values
    assert "hunter" not in secrets.scrub("login with hunter-1 or hunter-2 failed at https://chat.example/hunter-4")


def test_the_starter_config_finds_a_lake_named_from_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write_starter_config(tmp_path / "2026 notes", 'my: "lake" #1 ${X}')
    config = load_config(file)
    assert (config.name, config.sources[0].path) == ("2026-notes", f'{tmp_path}/my: "lake" #1 ${{X}}')
    with pytest.raises(UsageError, match="already exists"):
        write_starter_config(file.parent, None)


def test_a_home_from_a_later_release_is_refused(load):
    home = Home.open(load())
    (home.root / "format.json").write_json({"version": 2})
    with pytest.raises(UsageError, match=r"format 2.*Upgrade"):
        Home.open(load())
