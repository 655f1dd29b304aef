"""The options and output conventions that commands share."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from lakemill.storage.home import Home

DEFAULT_CONFIG = Path("lakemill.yaml")
opened: list["Home"] = []  # the command's home, once it has one, where an unforeseen error may have its cause

ConfigOption = Annotated[
    Path, typer.Option("--config", "-c", metavar="FILE", help="The pipeline's config: a path or an s3:// URI.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. The value is YAML. Repeatable."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]
VariantOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Train and score a trial that changes nothing that production uses.")
]
ParentOption = Annotated[str | None, typer.Option(metavar="REF", help="The version that the variant continues from.")]
ModelOption = Annotated[
    str, typer.Option("--model", metavar="REF", help="An alias, a version, a folder or a Hugging Face model id.")
]


def open_home(config: Path, overrides: list[str] | None, *, create: bool = False) -> "Home":
    from lakemill.pipeline.config_file import load_config
    from lakemill.storage.home import Home

    opened[:] = [Home.open(load_config(config, overrides or ()), create=create)]
    return opened[0]


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for the result: libraries and child processes print to it as they please."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
