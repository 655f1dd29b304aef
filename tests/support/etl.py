"""Running the data stages in the test's own process, so that all tests share one Spark context."""

import json
import uuid
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil

from lakemill.pipeline.config_file import validate
from lakemill.pipeline.graph import stage_named
from lakemill.pipeline.stage import StageContext
from lakemill.pipeline.stage_loading import load_stage
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome
from lakemill_etl.maintenance import health
from lakemill_etl.report.dumping import dump

STAGES = ("ingest_lake", "ingest_stream", "curate", "fit_tokenizer", "tokenize")
KEEP_ALL = {"filters": "none", "dedup": "exact"}  # for tests that are not about curation
TINY_MODEL = {
    "tokenizer": {"vocab_size": 300},
    "model": {"layers": 1, "hidden": 32, "heads": 2},
    "train": {"steps": 4, "seq_len": 16, "global_batch": 4, "micro_batch": 4},
    "parallel": {"tensor": 1},
}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def documents(count, start=0):
    return [{"id": f"d{n}", "text": f"Document {n} tells of the number {n * n}."} for n in range(start, start + count)]


def addresses_served():
    """The addresses that this process's descendants listen on."""
    sockets = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # an executor may be on its way out
            sockets += child.net_connections()
    return {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}


def without_spark():
    return mock.patch("lakemill_etl.spark.jobs.spark_context", side_effect=AssertionError("this needed Spark"))


def stage(name):
    return load_stage(stage_named(name))


def health_checks(home):
    return {check.name: check.run for check in health.checks(home)}


class Pipeline:
    """A config in `folder`, whose source is `folder/lake` unless told otherwise. It caches nothing."""

    def __init__(self, folder, **settings):
        self.folder, self.lake = Path(folder), Path(folder, "lake")
        self.lake.mkdir(parents=True, exist_ok=True)
        self.settings = {"name": "test", "sources": [{"name": "docs", "path": "lake"}], **settings}
        self.outcomes = {}

    @property
    def source(self):
        return self.settings["sources"][0]

    @property
    def home(self):
        return Home.open(validate(self.settings, self.folder / "lakemill.yaml"))

    def save(self):
        """Write the config for the command line."""
        (self.folder / "lakemill.yaml").write_text(json.dumps(self.settings))
        return self.folder / "lakemill.yaml"

    def context(self, name, **fields):
        home = self.home
        if "pinned" not in fields:
            fields["pinned"] = stage(name).pin(home)
        work = home.stages / name
        return StageContext(home, "run", work / uuid.uuid4().hex, work, upstream=dict(self.outcomes), **fields)

    def stage(self, name, **fields):
        outcome = stage(name).run(self.context(name, **fields))
        self.outcomes[name] = Outcome.model_validate_json(outcome.model_dump_json())
        return self.outcomes[name]

    def run(self, until):
        return [self.stage(name) for name in STAGES[: STAGES.index(until) + 1]][-1]

    def ingest(self):
        return self.stage("ingest_lake")

    def rows(self, table):
        rows = dump(self.home, table)
        return sorted(
            rows, key=lambda row: (row["source"], row.get("input", ""), row.get("position", 0), row["origin"])
        )

    def column(self, table, name):
        return [row[name] for row in self.rows(table)]
