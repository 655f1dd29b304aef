"""The commands of a history, through the functions that the command line calls. Each returns JSON values."""

import lakemill
from lakemill.lineage.erasures import Selector
from lakemill.pipeline import erasing, garbage
from lakemill.registry.history import ChampionHistory
from lakemill.registry.registry import Registry
from lakemill_etl.streaming.ingester import Ingester
from lakemill_etl.tables.store import Tables


def run(home, until=None, force=()):
    stages = lakemill.run(home.config, until=until, force=force).stages
    return {name: stage.outputs for name, stage in stages.items()}


def stream(home, ends):
    """Follow the topic until the table has each partition up to its offset in `ends`."""

    class CaughtUp:
        def is_set(self):
            return all(ingester._stored.inputs[name].offset >= end for name, end in ends.items())

    with Ingester(Tables(home), home.config.sources[1]) as ingester:
        ingester.follow(CaughtUp(), lambda tally: None)


def erase(home, doc_id):
    erasing.erase(home, Selector("doc", doc_id), "a test")


def gc(home):
    garbage.collect(home, dry_run=False)


def promote(home, version):
    with ChampionHistory.locked(Registry(home)) as history:
        history.promote(version, "a test", allow_erased=True)


def rollback(home):
    with ChampionHistory.locked(Registry(home)) as history:
        history.rollback("a test", allow_erased=True)
