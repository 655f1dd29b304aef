"""One seeded history: its steps, its faults, and the comparison with the model after each."""

import itertools
import json
import random
import sqlite3
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog

from lakemill.indexed import IndexedDataset
from lakemill.pipeline.verifying import verify
from support.etl import KEEP_ALL, TINY_MODEL, Pipeline, write_jsonl
from support.histories import commands
from support.histories.model import Model
from support.histories.workers import Fault, Worker, let_leases_expire

STEPS = 25
_DATA_COMMANDS = {"ingest": 2, "curate": 4, "tokenize": 2, "stream": 4, "erase": 3, "gc": 4}
_MODEL_COMMANDS = {"train": 6, "promote": 20, "rollback": 12}  # the last two are seldom possible
_READS = dict.fromkeys(["curate", "tokenize", "train"], frozenset({"docs", "feed"}))
_READS |= {"ingest": {"docs"}, "stream": {"feed"}}
# About how often each command passes each point. A fault that is set beyond the last time does not strike or count.
_POINTS = ("change", "written", "read", "list", "part", "loaded", "commit", "committing", "committed", "registry")
_PASSES = {
    "ingest": (32, 15, 35, 3, 2, 8, 1, 1, 1, 0),
    "stream": (10, 5, 10, 0, 1, 8, 1, 1, 1, 0),
    "curate": (75, 42, 75, 8, 8, 25, 6, 6, 6, 0),
    "tokenize": (88, 50, 100, 10, 8, 24, 5, 5, 5, 0),
    "train": (135, 80, 170, 18, 8, 25, 5, 5, 5, 40),
    "erase": (75, 18, 150, 25, 3, 30, 5, 5, 5, 0),
    "gc": (75, 0, 80, 12, 0, 12, 3, 3, 3, 0),
    "promote": (5, 0, 5, 0, 0, 0, 0, 0, 0, 8),
    "rollback": (5, 0, 5, 0, 0, 0, 0, 0, 0, 8),
}


@dataclass
class _Command:
    name: str
    worker: Worker
    fault: Fault | None
    on_success: Callable[[], None]
    erases: str | None = None
    during_erasure: bool = False
    disturbed: bool = False  # another command has run beside it


class History:
    def __init__(self, folder, seed, topic, *, trains):
        self._random, self._topic, self._folder = random.Random(seed), topic, folder
        self._weights = _DATA_COMMANDS | (_MODEL_COMMANDS if trains else {})
        on_delete = self._random.choice(["drop", "drop", "keep"])
        kafka = topic.settings | {"client": topic.settings["client"] | {"fetch_max_wait_ms": 5}}
        self._pipeline = Pipeline(
            folder,
            sources=[{"name": "docs", "path": "lake", "on_delete": on_delete}, {"name": "feed", "kafka": kafka}],
            ingest={"commit_seconds": 0.001, "max_rejected_share": 1},
            curate=KEEP_ALL | {"validation_fraction": 0.3},
            keep={"versions": 1, "runs": 3, "auto_gc": self._random.random() < 0.3},
            evaluate={"prompts": []},
            **TINY_MODEL,
        )
        self._home, self._model = self._pipeline.home, Model(on_delete == "drop")
        self._numbers, self._texts, self._doc_ids = itertools.count(), [], {}
        self._live, self._since_check, self._catalog = [], set(), None
        self.log, self.faults, self.commands = [], Counter(), Counter()
        (folder / "workers").mkdir()

    def play(self, steps=STEPS):
        try:
            self._write_file("base.jsonl", [self._new_text() for _ in range(24)])  # enough to train on, and never gone
            self._texts.clear()
            for _ in range(steps):
                self._step(depth=0)
                for text in sorted(self._model.being_erased):  # as the message of a half-done erasure asks
                    self._finish(self._start("erase", None, text))
                self._check_erased_text_is_gone()
            for name in ("tokenize", "gc", "tokenize"):
                self._finish(self._start(name, None))
            self._verify(deep=True)
        finally:
            for command in self._live:
                command.worker.end()

    def _step(self, depth):
        for _ in range(self._random.randint(0, 3)):
            self._change_inputs()
        name = self._choose()
        command = self._start(name, self._fault(name) if self._random.random() < (1, 0.7, 0)[depth] else None)
        command.worker.wait()
        if not command.worker.stopped:
            self._finish(command)
            if command.erases in self._model.being_erased and not depth:
                self._step(depth + 1)
        elif command.fault.kind == "stall":
            self._check()
            for _ in range(self._random.randint(1, 2)):
                let_leases_expire()
                self._step(depth + 1)
            self.log.append(f"wake {name}")
            command.worker.resume()
            self._finish(command)
        else:
            self._change_inputs()
            other = self._start(self._choose(_DATA_COMMANDS), None)
            other.worker.wait(or_blocked=True)
            command.worker.resume()
            self._finish(command, other)

    def _choose(self, weights=None):
        weights = dict(weights or self._weights)
        live = {command.name for command in self._live}
        if not self._erasable():
            del weights["erase"]
        if live & _MODEL_COMMANDS.keys() and live != {"train"}:  # the model follows one change of champion at a time
            weights = {name: weight for name, weight in weights.items() if name in _DATA_COMMANDS}
        if len(self._model.champions) < 2:
            weights.pop("rollback", None)
        if not self._unpromoted() or "train" in live:
            weights.pop("promote", None)
        return self._random.choices(list(weights), list(weights.values()))[0]

    def _fault(self, name):
        kind = self._random.choice(["kill", "stall", "stall", "overlap", "lost reply"])
        passes = {point: count for point, count in zip(_POINTS, _PASSES[name], strict=True) if count}
        points = [point for point in passes if kind != "lost reply" or point in ("written", "committed")]
        kind, point = (kind, self._random.choice(points)) if points else ("kill", "registry")
        return Fault(kind, point, self._random.randint(1, passes[point]))

    def _new_text(self):
        words = " ".join(self._random.choices(["lake", "mill", "river", "stone", "wheel", "grain", "flour"], k=12))
        self._texts.append(f"Text number {next(self._numbers)} says {words}.")
        return self._texts[-1]

    def _some_text(self):
        """Mostly a new text, but also one to reject, or an earlier one, which may have been erased."""
        dice = self._random.random()
        return (
            "" if dice < 0.15 else self._random.choice(self._texts) if dice < 0.3 and self._texts else self._new_text()
        )

    def _write_file(self, name, texts):
        draft = write_jsonl(self._folder / "draft", [{"id": f"k{next(self._numbers)}", "text": t} for t in texts])
        draft.rename(self._pipeline.lake / name)
        self._model.write_file(name, texts)

    def _change_inputs(self):
        dice, name = self._random.random(), f"{self._random.choice('abcd')}.jsonl"
        if dice < 0.4:
            self.log.append(f"write {name}")
            self._write_file(name, [self._some_text() for _ in range(self._random.randint(1, 4))])
        elif dice < 0.55 and (self._pipeline.lake / name).exists():
            self.log.append(f"delete {name}")
            (self._pipeline.lake / name).unlink()
            self._model.delete_file(name)
        else:
            self.log.append("produce")
            self._topic.send([self._message() for _ in range(self._random.randint(1, 4))], linger=0)

    def _message(self):
        partition, key, text = self._random.randrange(2), None, self._some_text()
        if self._random.random() < 0.3:  # an update or a tombstone, with a text that is never erased
            key = f"key-{partition}-{self._random.randrange(2)}"
            text = self._random.choice([None, f"Update {next(self._numbers)}.", f"Update {next(self._numbers)}."])
        self._model.produce(f"{self._topic.name}/{partition}", text, key)
        return partition, key and key.encode(), None if text is None else json.dumps({"text": text}).encode()

    def _erasable(self):
        return sorted(self._doc_ids.keys() - self._model.erased - self._model.being_erased)

    def _unpromoted(self):
        return sorted({row[0] for row in self._ask_mlflow("version from model_versions")} - self._model.ever_champion)

    def _start(self, name, fault, text=None):
        model, on_success = self._model, self._model.promise(_READS.get(name, ()))
        if name == "erase":
            text = text or self._random.choice(self._erasable())
            model.being_erased.add(text)
            arguments = commands.erase, self._doc_ids[text]
        elif name == "stream":
            ends = {name: len(each.versions[-1]) for name, each in model.inputs.items() if each.source == "feed"}
            arguments = commands.stream, ends
        elif name == "promote":
            arguments = commands.promote, self._unpromoted()[-1]
        elif name == "train":
            arguments = commands.run, None, ["train"]
        elif name in _READS:
            arguments = commands.run, "ingest_lake" if name == "ingest" else name
        else:
            arguments = (getattr(commands, name),)
        self.commands[name] += 1
        number = self.commands.total()
        self.log.append(f"{number}: {name} {text or ''} {fault or ''}")
        worker = Worker(
            partial(arguments[0], self._home, *arguments[1:]), fault, self._folder / "workers" / str(number)
        )
        self._live.append(_Command(name, worker, fault, on_success, text, bool(model.being_erased), bool(self._live)))
        for other in self._live[:-1]:
            other.disturbed = True
        self._since_check.add(name)
        return self._live[-1]

    def _finish(self, *ending):
        for command in ending:
            command.worker.wait()
        for command in ending:
            self._live.remove(command)
            self._account(command, alone=len(ending) == 1)
        command, outcome = ending[0], ending[0].worker.outcome
        before = list(self._model.champions)
        calm = "result" in outcome and not command.disturbed and not self._model.being_erased
        self._check(command.name if calm else None)
        if calm and command.name in ("tokenize", "train"):
            shards = outcome["result"]["tokenize"]["shards"]
            assert sum(len(IndexedDataset(shard["prefix"])) for shard in shards) == len(self._model.documents())
        if calm and command.name in ("promote", "rollback"):
            assert self._model.champions != before

    def _account(self, command, *, alone):
        worker, fault = command.worker, command.fault
        self.log.append(f"  {command.name}: {worker.outcome.get('error', 'ok' if worker.outcome else 'killed')}")
        if worker.struck:
            self.faults[fault.kind] += 1
        if "result" in worker.outcome:
            command.on_success()
            if command.erases:
                self._model.being_erased.discard(command.erases)
                self._model.erased.add(command.erases)
        errors = [line for line in worker.log.splitlines() if "Upkeep skipped" in line]
        errors += [worker.outcome["error"]] if "error" in worker.outcome else []
        excuses = ["lost reply"] if worker.struck and fault.point == "written" else []
        excuses += ["was cut short"] if command.during_erasure or self._model.being_erased else []
        excuses += ["another run took over"] if worker.struck and fault.kind == "stall" else []
        excuses += ["Try again when it ends"] if not alone else []
        excuses += ["Start a new run"] if command.disturbed else []
        for error in errors:
            assert any(words in error for words in excuses), f"{command.name} failed: {error}"

    def _check(self, succeeded=None):
        """Compare with the model. `succeeded` is a command that has just done so with no other beside it."""
        acted, self._since_check = self._since_check, {command.name for command in self._live}
        rows = {name: self._rows(name) for name in ("raw", "rejects", "curated", "dropped")}
        may_have_read = {source for name in acted for source in _READS.get(name, ())}
        settled = _READS.get(succeeded, ())
        self._model.check_rows(rows["raw"], rows["rejects"], may_have_read=may_have_read, settled=settled)
        is_current = succeeded in ("curate", "tokenize", "train")
        self._model.check_curated(rows["curated"], rows["dropped"], rows["raw"], is_current=is_current)
        self._doc_ids |= {row["text"]: row["doc_id"] for row in rows["raw"] if row["text"] in self._texts}
        champion = self._ask_mlflow("version from registered_model_aliases where alias = 'champion'")
        self._model.check_champion(
            champion[0][0] if champion else None,
            may_be_new=bool(acted & {"train", "promote"}),
            may_roll_back="rollback" in acted,
        )
        self._verify(deep=False)

    def _verify(self, *, deep):
        verdict = verify(self._home.config, deep=deep)
        assert verdict.ok, verdict.problems

    def _check_erased_text_is_gone(self):
        for file in self._folder.glob(".lakemill/warehouse/*/*/data/*/*.parquet") if self._model.erased else ():
            if file.read_bytes().endswith(b"PAR1") and "text" in (parquet := pq.ParquetFile(file)).schema.names:
                assert not self._model.erased.intersection(parquet.read(["text"])["text"].to_pylist()), file

    def _rows(self, name):
        """Read a table with PyIceberg's planning and Arrow alone."""
        database = self._folder / ".lakemill" / "catalog.db"
        if not database.exists():
            return []
        if self._catalog is None:
            self._catalog = SqlCatalog("lakemill", uri=f"sqlite:///{database}")
        if not self._catalog.table_exists(("test", name)):
            return []
        files = [task.file.file_path for task in self._catalog.load_table(("test", name)).scan().plan_files()]
        return [row for file in files for row in pq.ParquetFile(file.removeprefix("file://")).read().to_pylist()]

    def _ask_mlflow(self, query):
        database = self._folder / ".lakemill" / "mlflow" / "mlflow.db"
        if not database.exists():
            return []
        with closing(sqlite3.connect(database)) as connection:
            return connection.execute(f"select {query}").fetchall()
