import itertools

import pytest
from mlflow import MlflowClient

from lakemill import LakemillError, UsageError
from lakemill.cli.models import _standing
from lakemill.config import Config
from lakemill.registry.history import ChampionHistory
from lakemill.registry.registry import Registry
from lakemill.storage.home import Home

NAMES = (f"p{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("a home 100%")


@pytest.fixture
def registry(folder):
    config = Config.model_validate({"name": next(NAMES), "home": str(folder), "sources": [{"name": "s", "path": "x"}]})
    registry = Registry(Home.open(config))
    for _ in range(4):
        registry.add(folder.as_uri(), None, {}, "")
    return registry


def move(registry, *steps):
    for step in steps:
        with ChampionHistory.locked(registry) as history:
            history.rollback("bad") if step == "back" else history.promote(step, "good")


def champion(registry):
    client = MlflowClient(registry.connection.uri, registry.connection.uri)
    return int(client.get_model_version_by_alias(registry.name, "champion").version)


def test_rollback_walks_back_through_the_champions_and_not_the_version_numbers(registry):
    move(registry, 1, 3, 4, "back")
    assert champion(registry) == 3
    move(registry, 2, "back", "back")
    assert champion(registry) == 1
    assert ChampionHistory(registry).rolled_back() == {2, 3, 4}
    with pytest.raises(UsageError, match="nothing to roll back to"):
        move(registry, "back")


def test_promoting_by_hand_lifts_a_rollback(registry, monkeypatch):
    monkeypatch.setenv("LAKEMILL_ACTOR", "operator")
    move(registry, 1, 2, "back", 2)
    history = ChampionHistory(registry)
    assert history.rolled_back() == set()
    assert [(e.action, e.version, e.who, e.why) for e in history.events[2:]] == [
        ("rollback", 1, "operator", "bad"),
        ("promote", 2, "operator", "good"),
    ]


def test_an_alias_moved_in_mlflow_enters_the_history(registry):
    move(registry, 1, 2)
    registry.set_alias("champion", 4)
    move(registry, "back")
    assert champion(registry) == 2
    assert [event.version for event in ChampionHistory(registry).events] == [1, 2, 4, 2]


@pytest.mark.parametrize("alias_moved", [False, True])
def test_a_crash_during_a_move_leaves_history_and_alias_in_agreement(registry, monkeypatch, alias_moved):
    move(registry, 1, 2)
    set_alias = registry.set_alias

    def crash(*arguments):
        if alias_moved:
            set_alias(*arguments)
        raise SystemExit

    monkeypatch.setattr(registry, "set_alias", crash)
    with pytest.raises(SystemExit):
        move(registry, "back")
    history = ChampionHistory(registry)
    assert history.events[-1].version == champion(registry) == (1 if alias_moved else 2)
    assert history.rolled_back() == ({2} if alias_moved else set())


def test_a_move_that_stalled_cannot_write_over_a_later_one(registry):
    move(registry, 1)
    with ChampionHistory.locked(registry) as stalled:
        ChampionHistory(registry, stalled._lease).promote(2, "meanwhile")
        with pytest.raises(LakemillError, match="changed the champion meanwhile"):
            stalled.promote(3, "late")
    assert (champion(registry), [event.version for event in ChampionHistory(registry).events]) == (2, [1, 2])


def test_the_list_the_tags_and_the_card_say_how_a_version_stands_now(registry):
    for version, verdict in ((1, "promoted"), (2, "promoted"), (3, "refused")):
        registry.annotate(version, {"gate.verdict": verdict}, "The card.")

    def shown(version):
        client = MlflowClient(registry.connection.uri, registry.connection.uri)
        standing, card = client.get_model_version(registry.name, str(version)).description.split("\n\n")
        assert card == "The card."
        found = registry.resolve(str(version))
        listed = _standing(found, ChampionHistory(registry).events)
        return listed, standing.rpartition(" ")[0], "rolled_back" in found.tags

    move(registry, 1, 2, "back")
    assert shown(2) == ("promoted, then rolled back", "Rolled back on", True)
    move(registry, 2)
    assert shown(2) == ("promoted", "Champion since", False)
    move(registry, 3)
    assert shown(3) == ("refused, then promoted by hand", "Champion since", False)
    assert shown(2) == ("promoted", "Champion until", False)
