"""Erasure in and around the registry: tags on affected versions, their generated samples, and the pages."""

import re
import sqlite3
from collections.abc import Collection
from contextlib import closing
from tempfile import TemporaryDirectory

from lakemill.lineage.erasures import REMOVED, Erasure
from lakemill.registry.model_records import ModelRecord, model_record_files, write_model_record
from lakemill.registry.registry import ERASED_TAG, Registry, Version
from lakemill.storage.home import COMPARISON_PAGE, DATA_REPORT, Home
from lakemill.storage.records import read_hint

_SAMPLES = re.compile(r"(?<=^### Samples\n\n).*?(?=\n\n###|\n\nThe rest is|\Z)", re.DOTALL | re.MULTILINE)


def tag_versions(registry: Registry, erasure: Erasure) -> None:
    for version in registry.versions():
        earlier = version.erasures
        if version.number in erasure.affected_models and erasure.id not in earlier:
            registry.annotate(version.number, {ERASED_TAG: " ".join([*earlier[-100:], erasure.id])})


def clean_models(registry: Registry, erasure: Erasure) -> set[str]:
    """Return the ids of the models known not to have read the documents. Any other may recite them."""
    unaffected = (version for version in registry.versions() if version.number not in erasure.affected_models)
    return {version.model_id for version in unaffected if version.model_id}


def erase_model_texts(registry: Registry, erasure: Erasure, clean: Collection[str]) -> None:
    """Remove the pages, and the text that models outside `clean` generated, from records and MLflow."""
    versions = registry.versions()
    affected = [version for version in versions if version.number in erasure.affected_models]
    _erase_recorded_samples(registry.home, clean)
    for version in affected:
        if version.model_id and version.mlflow_run_id:  # lakemill published no samples for any other
            _erase_published_samples(registry, version)
    if versions:
        _erase_reports(registry)
    if (file := registry.connection.database) and file.exists():
        registry.connection.check_database(deep=True)
        # SQLite keeps the bytes of old values in its free pages.
        with closing(sqlite3.connect(file, timeout=60)) as database:
            database.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")


def _erase_recorded_samples(home: Home, clean: Collection[str]) -> None:
    for file in model_record_files(home):
        model = read_hint(file, ModelRecord)
        if model is None:  # what is left of it may still hold samples, which come last
            if b'"samples"' in (remains := file.read_bytes()):
                file.write_bytes(remains.partition(b'"samples"')[0])
        elif model.model_id not in clean and model.evaluated.samples:
            evaluated = model.evaluated.model_copy(update={"samples": []})
            write_model_record(home, model.model_copy(update={"evaluated": evaluated}))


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
    """Blank the data report and the comparison page of every run, deleted ones too: they quote unread documents."""
    from mlflow.entities import ViewType

    experiment, page = registry.connection.experiment_id(), None
    with registry.connection.client() as client:
        while page is None or page.token:
            page = client.search_runs([experiment], run_view_type=ViewType.ALL, page_token=page.token if page else None)
            for run_id in (run.info.run_id for run in page):
                for name in {DATA_REPORT, COMPARISON_PAGE} & {file.path for file in client.list_artifacts(run_id)}:
                    client.log_text(run_id, f"<!doctype html><p>{REMOVED}</p>", name)
