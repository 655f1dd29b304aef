"""A pipeline of two sources with junk in one, and the command line run in this process, for tests of variants."""

import hashlib
import json
from pathlib import Path

from typer.testing import CliRunner

from lakemill import load_config
from lakemill.cli.main import app
from lakemill.storage.home import Home
from support.pipelines import paragraphs, write_documents, write_pipeline

SOURCES = [{"name": "docs", "path": "lake", "id_field": "id"}, {"name": "more", "path": "more", "id_field": "id"}]
JUNK = [f"{number} ### {'$' * 40} {number * 7919}" for number in range(30)]


def two_sources(folder, **sections):
    write_documents(folder / "more" / "a.jsonl", [*paragraphs()[200:260], *JUNK])
    return write_pipeline(folder, 120, sources=SOURCES, **sections)


def call(config, *arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "-c", str(config), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.JSONDecoder().raw_decode(result.stdout, result.stdout.index("{\n" if "list" not in arguments else "["))[
        0
    ]


def sets(*overrides):
    return [f"--set={each}" for each in overrides]


def home_of(config):
    return Home.open(load_config(config))


def checksum(file):
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def weights(export):
    return checksum(Path(export) / "model.safetensors")


def outputs(run, stage):
    return run["stages"][stage]["outputs"]
