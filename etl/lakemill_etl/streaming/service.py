"""`lakemill stream`: reads every Kafka source, each in a thread, until a signal comes."""

import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.providers.etl import RowCounts
from lakemill.storage.home import Home
from lakemill_etl.ingestion.outcome import Tally, report_rejects
from lakemill_etl.streaming.ingester import Ingester
from lakemill_etl.tables.catalog import warn_if_machine_local
from lakemill_etl.tables.store import Tables

log = logging.getLogger(__name__)


def stream(home: Home) -> RowCounts:
    sources = [source for source in home.config.sources if source.kafka]
    if not sources:
        raise UsageError("No source has a kafka section, so there is nothing to stream. `lakemill run` reads files.")
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    warn_if_machine_local(home)
    tables, total = Tables(home), Tally()
    tables.add_new_columns()
    with ThreadPoolExecutor(len(sources)) as pool:
        for tally in pool.map(partial(_follow, tables, stop), sources):
            total.add(tally)
    log.info("Stopped after committing %s rows and %s rejects.", f"{total.accepted:,}", f"{total.rejected:,}")
    return RowCounts(read=total.read, accepted=total.accepted, rejected=total.rejected, not_matching=total.not_matching)


def _follow(tables: Tables, stop: threading.Event, source: Source) -> Tally:
    def committed(tally: Tally) -> None:
        if tally.accepted:
            log.info("%s: committed %s rows.", source.name, f"{tally.accepted:,}")
        report_rejects(source, tally)

    try:
        with Ingester(tables, source) as ingester:
            log.info("%s: connected. Stop with Ctrl-C or SIGTERM.", source.name)
            ingester.follow(stop, committed)
            return ingester.tally
    finally:
        stop.set()  # one source's failure ends the others, so that a supervisor sees it
