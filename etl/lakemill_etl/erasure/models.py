"""Erasure in and around the registry: tags on affected versions, their generated samples, and the data reports."""

import re
import sqlite3
from collections.abc import Collection
from contextlib import closing
from tempfile import TemporaryDirectory

from lakemill.cache import read_manifest
from lakemill.erasures import ERASED, Erasure
from lakemill.home import DATA_REPORT, Home
from lakemill.model_records import all_model_records, write_model_record
from lakemill.runs import Run
from lakemill.stage import Outcome
from lakemill.tracking.registry import Registry, Version
from lakemill_etl.erasure.quotes import REMOVED

_SAMPLES = re.compile(r"(?<=^### Samples\n\n).*?(?=\n\n###|\n\nThe rest is|\Z)", re.DOTALL | re.MULTILINE)


def tag_versions(registry: Registry, erasure: Erasure) -> None:
    for version in registry.versions():
        earlier = version.tags.get(ERASED, "").split()
        if version.number in erasure.affected_models and erasure.id not in earlier:
            registry.annotate(version.number, {ERASED: " ".join([*earlier[-100:], erasure.id])})


def erase_model_texts(registry: Registry, erasure: Erasure) -> None:
    """A model that has read a document may recite it, so only the samples of versions known to be clean stay."""
    versions = registry.versions()
    affected = [version for version in versions if version.number in erasure.affected_models]
    _erase_stored_samples(registry.home, {version.model_id for version in versions if version not in affected})
    for version in affected:
        _erase_published_samples(registry, version)
    if versions:
        _erase_reports(registry)
    if registry.connection.uri.startswith("sqlite:") and not registry.connection.is_unborn:
        from sqlalchemy import make_url

        # SQLite keeps the bytes of old values in its free pages.
        with closing(sqlite3.connect(make_url(registry.connection.uri).database or "", timeout=60)) as database:
            database.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")


def _erase_stored_samples(home: Home, clean: Collection[str | None]) -> None:
    def without(outcome: Outcome) -> Outcome:
        return outcome.model_copy(update={"details": outcome.details | {"samples": []}})

    for model in all_model_records(home):
        if model.model_id not in clean and model.evaluated.samples:
            evaluated = model.evaluated.model_copy(update={"samples": []})
            write_model_record(home, model.model_copy(update={"evaluated": evaluated}))
    for entry in (home.stages / "evaluate").children():
        manifest = read_manifest(entry / "manifest.json") if entry.name.isalnum() else None
        if manifest and manifest.identity["model"] not in clean:
            manifest = manifest.model_copy(update={"outcome": without(manifest.outcome)})
            (entry / "manifest.json").write_bytes(manifest.model_dump_json(indent=1).encode())
    for run in Run.newest_first(home):
        records = run.records()
        record = records.get("evaluate")
        if record and record.outcome.details.get("samples") and records["train"].outcome.content_id not in clean:
            run.save("evaluate", record.model_copy(update={"outcome": without(record.outcome)}))


def _erase_published_samples(registry: Registry, version: Version) -> None:
    with registry.connection.client() as client, TemporaryDirectory(prefix="lakemill-") as scratch:
        description = client.get_model_version(registry.name, str(version.number)).description or ""
        client.update_model_version(registry.name, str(version.number), _SAMPLES.sub(REMOVED, description))
        run_id = version.mlflow_run_id or ""
        if any(file.path == "model_card.md" for file in client.list_artifacts(run_id)):
            with open(client.download_artifacts(run_id, "model_card.md", scratch), encoding="utf-8") as card:
                client.log_text(run_id, _SAMPLES.sub(REMOVED, card.read()), "model_card.md")
        client.log_dict(run_id, {"samples": []}, "samples.json")


def _erase_reports(registry: Registry) -> None:
    """Of every run, deleted ones too: a report also quotes documents that no model read."""
    from mlflow.entities import ViewType

    experiment, page = registry.connection.experiment_id(), None
    with registry.connection.client() as client:
        while page is None or page.token:
            page = client.search_runs([experiment], run_view_type=ViewType.ALL, page_token=page.token if page else None)
            for run_id in (run.info.run_id for run in page):
                if any(file.path == DATA_REPORT for file in client.list_artifacts(run_id)):
                    client.log_text(run_id, f"<!doctype html><p>{REMOVED}</p>", DATA_REPORT)
