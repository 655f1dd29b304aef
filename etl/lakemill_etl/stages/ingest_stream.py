"""The `ingest_stream` stage: Kafka topics, up to the pinned offsets, into `raw` and `rejects`."""

from typing import Any

from lakemill.home import Home
from lakemill.stage import Outcome, StageContext
from lakemill_etl.ingestion.outcome import Tally, outcome


def pin(home: Home) -> dict[str, Any]:
    return {}


def run(context: StageContext) -> Outcome:
    return outcome(Tally(), {}, changed=False)
