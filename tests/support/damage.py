"""A lived-in project that tests can damage, and put back."""

import json
import shutil
from pathlib import Path

import yaml
from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as RegistryStore
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore as TrackingStore
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from typer.testing import CliRunner

import lakemill
from lakemill.cli.main import app
from lakemill_etl.tables.catalog import forget_connections
from support.pipelines import paragraphs, write_documents, write_pipeline

SECRET = "Oyelaran-Voss"


def forget_open_files():
    """What a new process would not remember."""
    forget_connections()
    manifest.clear_manifest_cache()
    for store in (TrackingStore, RegistryStore):
        for engine in store._engine_map.values():
            engine.dispose()


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.config, self.home = self.folder / "lakemill.yaml", self.folder / ".lakemill"
        self.pipeline = self.home / "pipelines/small"

    @classmethod
    def lived_in(cls, folder, topic):
        """Two versions, the second continued; a topic; an erasure; an edited file; and a file that has gone."""
        texts, project = paragraphs(), cls(folder)
        sources = [
            {"name": "docs", "path": "lake", "id_field": "id"},
            {"name": "news", "kafka": topic.settings, "id_field": "id"},
        ]
        train = {"steps": 4, "checkpoint_every": 2}
        write_pipeline(folder, 80, sources=sources, train=train, retrain={"mode": "continue"})
        write_documents(project.folder / "lake/edited.jsonl", texts[80:83])
        messages = [(n % 2, None, json.dumps({"id": f"n{n}", "text": text})) for n, text in enumerate(texts[100:130])]
        topic.send([*messages[:20], (0, None, "not json")])
        project.run()
        write_documents(project.folder / "lake/gone.jsonl", texts[130:135])
        write_documents(project.folder / "lake/edited.jsonl", texts[86:89])  # no model reads these
        project.run(until="ingest_lake")
        (project.folder / "lake/gone.jsonl").unlink()
        write_documents(project.folder / "lake/edited.jsonl", texts[83:86])
        write_documents(project.folder / "lake/second.jsonl", [*texts[140:170], f"{SECRET}: {texts[170]}"])
        with open(project.folder / "lake/second.jsonl", "a") as file:
            file.write("{broken\n")
        topic.send(messages[20:])
        project.run(until="curate")
        project.cli("erase", "--contains", SECRET, "--yes")
        project.run()
        project.cli("models", "promote", "2")
        project.cli("gc")
        project.run()
        return project

    def copy_to(self, folder):
        forget_open_files()
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.folder, folder)
        return Project(folder)

    def run(self, *overrides, until=None):
        return lakemill.run(lakemill.load_config(self.config, overrides), until=until)

    def cli(self, *arguments, status=0):
        result = CliRunner().invoke(
            app, [*map(str, arguments), "-c", str(self.config), "--json"], catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return json.loads(result.stdout)

    def settings(self):
        return yaml.safe_load(self.config.read_text())

    def change_config(self, **sections):
        self.config.write_text(yaml.safe_dump(self.settings() | sections))

    def table(self, name):
        """Open a table as any other reader would."""
        return SqlCatalog("lakemill", uri=f"sqlite:///{self.home}/catalog.db").load_table(f"small.{name}")

    def rows(self):
        """What `raw` and `rejects` hold."""
        columns = {"raw": ("source", "origin", "key", "text"), "rejects": ("source", "origin", "reason")}
        tables = (self.table(name).scan(selected_fields=fields).to_arrow() for name, fields in columns.items())
        return [sorted(table.to_pylist(), key=repr) for table in tables]

    def files(self):
        return {
            path: path.read_bytes() for path in self.home.rglob("*") if path.is_file() and "leases" not in path.parts
        }
