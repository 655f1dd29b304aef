"""What the erased mark changes: what commands show, who may become champion, and where a run starts."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from lakemill import UsageError
from lakemill.cli.main import app
from lakemill.registry import retraining
from lakemill.registry.history import ChampionHistory
from support.lineage import add_model, open_registry, record_path

NAMES = (f"p{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def registry(folder):
    """Versions 1, 2 and 3, each continued from the one before, and each champion in its turn."""
    registry = open_registry(folder, next(NAMES), retrain={"mode": "continue"})
    for documents, parent in (("a", None), ("ab", 1), ("abc", 2)):
        add_model(registry, documents, parent)
    return registry


def mark(registry, *numbers):
    for number in numbers:
        registry.annotate(number, {"erased": "an-erasure"})


def reopened(registry, **sections):
    return open_registry(registry.home.root.uri, registry.name, **sections)


def start(registry):
    return retraining.choose_start(registry, registry.home.pipeline / "attempt")


def models(registry, *arguments):
    config = Path(registry.home.root.uri) / f"{registry.name}.yaml"
    config.write_text(yaml.safe_dump(registry.home.config.plain()))
    shown = CliRunner().invoke(app, ["models", *map(str, arguments), "-c", str(config)], catch_exceptions=False).stdout
    return json.loads(shown) if "--json" in arguments else shown


def test_every_command_shows_the_mark_and_only_a_flag_makes_such_a_version_champion(registry, tmp_path):
    mark(registry, 2)
    assert [row["erased"] for row in models(registry, "list", "--json")] == [False, True, False]
    assert ["yes" in line.split() for line in models(registry, "list").splitlines()[1:]] == [False, True, False]
    assert models(registry, "show", 2, "--json")["erasures"] == ["an-erasure"]
    assert "may recite" in models(registry, "show", 2)
    assert "Version 2 is marked erased" in models(registry, "export", 2, tmp_path / "a")
    assert models(registry, "export", 2, tmp_path / "b", "--json")["erased"] is True

    for command in (["rollback"], ["promote", 2]):
        with pytest.raises(UsageError, match=r"Version 2 is marked erased.*--allow-erased"):
            models(registry, *command)
    assert (registry.by_alias("champion").number, len(ChampionHistory(registry).events)) == (3, 3)
    assert "Version 2 is marked erased" in models(registry, "rollback", "--allow-erased")
    assert models(registry, "promote", 3, "--json")["erased"] is False
    assert models(registry, "promote", 2, "--allow-erased", "--json")["erased"] is True
    assert [event["erased"] for event in models(registry, "history", "--json")[2:]] == [False, True, False, True]


def test_a_run_starts_from_the_newest_clean_ancestor_and_does_not_wait_for_new_documents(registry):
    assert (start(registry).parent.version, start(registry).recovery) == (3, None)
    for erased, expected in ((3, 2), (2, 1), (1, None)):
        mark(registry, erased)
        prepared = start(registry)
        assert (prepared.champion.version, prepared.parent and prepared.parent.version) == (3, expected)
        assert (f"version {expected}." if expected else "from scratch") in prepared.recovery
        shards = prepared.champion.data.shards
        assert retraining.reason_to_wait(registry.home, prepared.champion, prepared.parent, shards, {}) is None
    assert (
        "trains from org/base"
        in start(reopened(registry, retrain={"mode": "continue"}, model={"from": "org/base"})).recovery
    )
    assert start(reopened(registry, retrain={"mode": "continue", "allow_erased_parent": True})).parent.version == 3


def test_recovery_passes_over_damage_and_fetches_weights_that_were_freed(registry):
    mark(registry, 3)
    stored = Path(registry.home.stages.uri) / "made-up"
    record_path(registry, 3).write_text("{")
    (stored / "2" / "export" / "model.safetensors").unlink()
    prepared = start(registry)
    assert (prepared.parent.version, Path(prepared.parent.export, "model.safetensors").exists()) == (2, True)
    assert prepared.parent.export in prepared.in_use().files
    shutil.rmtree(stored / "2" / "data")  # MLflow's copy
    assert start(registry).parent.version == 1
    (stored / "1" / "shard.ids").write_bytes(b"")
    assert start(registry).parent is None


def test_recovery_takes_no_ancestor_whose_heirs_the_gate_would_refuse(registry):
    with ChampionHistory.locked(registry) as history:
        history.rollback("3 is bad")
        history.rollback("2 is bad")
        history.promote(3, "3 is fine after all")
    mark(registry, 3)
    assert start(registry).parent.version == 1
