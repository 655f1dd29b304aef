import json
import re

import pytest
import yaml

from lakemill import UsageError, load_config, secrets
from lakemill.cli.starter import write_starter_config
from lakemill.config import Config
from lakemill.pipeline.engine import begin_run, rejoin_run
from lakemill.storage.home import Home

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


def kafka(name, password, servers=None):
    client = {"sasl_plain_username": "me", "sasl_plain_password": password}
    return {"name": name, "kafka": {"bootstrap_servers": servers or f"{name}:9092", "topic": "t", "client": client}}


def rejoined(tmp_path, before, after):
    """The config that a later stage gets, when the file changes from `before` to `after` during a run."""
    base = {"name": "p", "home": str(tmp_path), "sources": [{"name": "docs", "path": "lake"}]}
    begin_run(Config.model_validate(base | before), "r")
    return rejoin_run(Config.model_validate(base | after), "r").home.config


def test_a_source_gets_its_own_secret_wherever_it_has_moved_and_never_anothers(tmp_path, caplog):
    before = [kafka("a", "old-a"), kafka("b", "old-b"), kafka("gone", "old-gone"), kafka("moved", "old-moved")]
    after = [kafka("new", "for-new"), kafka("b", "for-b"), kafka("a", "for-a"), kafka("moved", "for-x", "x:9092")]
    sources = rejoined(tmp_path, {"sources": before}, {"sources": after}).sources
    passwords = {source.name: source.kafka.client.get("sasl_plain_password") for source in sources}
    assert passwords == {"a": "for-a", "b": "for-b", "gone": None, "moved": None}
    assert [re.search(r'sources\["(\w+)"', each.message)[1] for each in caplog.records] == ["gone", "moved"]
    assert "for-" not in caplog.text


@pytest.mark.parametrize(
    "section",
    [
        "catalog: {type: rest, uri: 'https://HOST', properties: {token: SECRET}}",
        "catalog: {type: rest, uri: 'https://c', properties: {credential: SECRET, oauth2-server-uri: 'https://HOST'}}",
        "catalog: {type: postgres, uri: 'postgresql://me:SECRET@HOST/db'}",
        "mlflow: {tracking_uri: 'https://me:SECRET@HOST'}",
        "airflow: {url: 'https://HOST', password: SECRET}",
        "airflow: {url: 'https://a', username: HOST, password: SECRET}",
        "sync: {url: 'https://HOST', token: SECRET}",
        "spark: {conf: {fs.s3a.endpoint: HOST, fs.s3a.secret.key: SECRET}}",
    ],
)
def test_a_rotated_secret_is_used_and_one_for_another_server_is_withheld(tmp_path, section):
    def values(host, secret):
        return yaml.safe_load(section.replace("HOST", host).replace("SECRET", secret))

    before = values("first-host", "old-secret")
    assert "new-secret" in json.dumps(rejoined(tmp_path, before, values("first-host", "new-secret")).plain())
    pinned = json.dumps(rejoined(tmp_path, before, values("second-host", "new-secret")).plain())
    assert ("first-host" in pinned, "second-host" in pinned, "new-secret" in pinned) == (True, False, False)


def doubling(form, levels):
    """YAML in which each level names the one before it nine times."""
    lines = (f"l{n}: &l{n} " + form.replace("_", ", ".join([f"*l{n - 1}"] * 9)) for n in range(1, levels + 1))
    return "{" + ", ".join(["l0: &l0 {a: b}", *lines]) + "}"


BEYOND_LIMITS = {
    "aliases": (doubling("[_]", 9), "more than 100,000 values"),
    "merges": (doubling("{<<: [_]}", 9), "more than 100,000 values"),
    "long aliases": (f"[&s {'a' * 20_000}{', *s' * 1000}]", "more than 10,000,000 characters"),
    "a list in itself": ("&s [*s]", "inside the value that it names"),
    "a merge of itself": ("&m {<<: *m}", "inside the value that it names"),
    "depth": ("[" * 2000 + "]" * 2000, "more than 32 levels"),
    "depth by aliases": ("[&l0 []" + "".join(f", &l{n + 1} [*l{n}]" for n in range(99)) + "]", "more than 32 levels"),
    "size": ("a" * 1_000_001, "over 1,000,000 bytes"),
    "a number": ("1" + ":1" * 100_000, "number has more than 100"),
    "a wrong tag": ("!!bool maybe", "is not YAML text"),
    "another wrong tag": ("!!timestamp now", "is not YAML text"),
}


@pytest.mark.parametrize("case", BEYOND_LIMITS)
def test_yaml_beyond_a_limit_is_refused_in_one_line_in_the_file_and_in_an_override(load, case):
    text, message = BEYOND_LIMITS[case]
    for arguments, origin in (
        ([f"{MINIMAL}curate: {text}"], "lakemill.yaml"),
        ([MINIMAL, f"curate={text}"], "--set curate"),
    ):
        with pytest.raises(UsageError, match=f"{origin}.*{message}") as caught:
            load(*arguments)
        assert (caught.value.exit_status, "\n" in str(caught.value), len(str(caught.value)) < 400) == (2, False, True)


def test_overrides_that_are_not_yaml_have_the_same_limits(load, tmp_path):
    with pytest.raises(UsageError, match="more than 32 levels"):
        load(MINIMAL, "a." * 2000 + "a=1")
    (endless := []).append(endless)
    with pytest.raises(UsageError, match="more than 32 levels"):
        load_config(tmp_path / "lakemill.yaml", {"sources": endless})


def test_many_or_long_mistakes_give_a_short_message(load):
    with pytest.raises(UsageError, match="501 problems, of which the first 20") as caught:
        load(MINIMAL + "".join(f"key{n}: 1\n" for n in range(500)) + f"train: {{steps: {'x' * 50_000}}}")
    assert len(str(caught.value)) < 10_000


def test_anchors_and_merges_work_and_an_override_changes_only_one_use(load):
    config = load(
        "name: p\nsources:\n"
        "  - {name: a, kafka: &k {<<: &base {bootstrap_servers: b, topic: base}, topic: a}}\n"
        "  - &b {name: b, kafka: {<<: *k, topic: b}}\n"
        "  - {<<: *b, name: c}\n",
        "sources.2.kafka.topic=c",
    )
    assert [(source.kafka.bootstrap_servers, source.kafka.topic) for source in config.sources] == [
        ("b", n) for n in "abc"
    ]
