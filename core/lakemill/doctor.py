"""Checking that a machine and a config can run the pipeline, without running it."""

import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from lakemill import extras, failures, secrets
from lakemill.config.loading import load_config
from lakemill.errors import LakemillError
from lakemill.home import Home
from lakemill.tracking.registry import Registry


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "absent", "failed"]
    detail: str


def examine(config: Path | None, overrides: list[str]) -> list[Finding]:
    findings = [_try(f"extra {name}", partial(_extra, name)) for name in ("etl", "training", "serving")]
    if extras.missing("airflow"):
        findings.append(Finding("extra airflow", "absent", 'Only `lakemill up` needs it: pip install ".[airflow]"'))
    else:
        findings.append(Finding("extra airflow", "ok", "installed"))
    has_etl, has_training = not extras.missing("etl"), not extras.missing("training")
    if has_training:
        findings.append(_try("GPUs", lambda: extras.load("lakemill_training.health").devices()))
    try:
        home = Home.open(load_config(config, overrides)) if config else None
    except LakemillError as error:
        home = None
        findings.append(Finding("config", "failed", str(error)))
    if config is None:
        findings.append(Finding("config", "absent", "No lakemill.yaml here, so only the machine is checked."))
    if home is None:
        return findings + ([_try("Java", lambda: extras.load("lakemill_etl.health").java())] if has_etl else [])

    checks: list[tuple[str, Callable[[], str]]] = [
        ("config", lambda: str(config)),
        ("storage", partial(_storage, home)),
    ]
    if has_etl:
        checks += extras.load("lakemill_etl.health").checks(home)
    if has_training:
        checks += [("layout", partial(_layout, home)), ("MLflow", partial(_mlflow, home))]
    return findings + [_try(name, check) for name, check in checks]


def _try(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except Exception as error:
        return Finding(name, "failed", str(failures.explain(error)))


def _extra(name: str) -> str:
    extras.require(name)
    return "installed"


def _storage(home: Home) -> str:
    probe = home.root / f".probe-{uuid.uuid4().hex}"
    try:
        if not probe.swap(None, b"1") or probe.swap(None, b"2"):
            raise LakemillError(
                f"{home.root} ignores conditional writes, which leases need. Use a store that has them."
            )
    finally:
        probe.delete()
    free = f", {shutil.disk_usage(home.root.uri).free / 1e9:,.0f} GB free" if home.root.is_local else ""
    return f"{home.root} is writable{free}"


def _layout(home: Home) -> str:
    extras.load("lakemill_training.stage").pin(home)
    return "divides the model, the batch and the sequence"


def _mlflow(home: Home) -> str:
    registry = Registry(home)
    return f"{secrets.scrub(registry.connection.uri)}, {len(registry.versions())} versions"
