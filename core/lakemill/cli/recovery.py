"""The `verify`, `repair` and `backup` commands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from lakemill.cli.options import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    SetOption,
    print_json,
    stdout_to_stderr,
)

if TYPE_CHECKING:
    from lakemill.pipeline.verifying import Finding

DeepOption = Annotated[bool, typer.Option("--deep", help="Also read every file, and check its content.")]

_SHOWN = 30


def verify(
    deep: DeepOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the tables, shards, checkpoints, records and registry. Exit 1 if anything is wrong."""
    from lakemill.pipeline import verifying
    from lakemill.pipeline.config_file import load_config
    from lakemill.storage.home import Home

    home = Home(load_config(config, overrides or ()))
    with stdout_to_stderr():
        verdict = verifying.verify(home.config, deep)
    if as_json:
        print_json(verdict.model_dump())
    elif verdict.ok:
        stored = home.pipeline.exists()
        print(f"Nothing is wrong in {home.root}." if stored else f"{home.config.name} has nothing in {home.root} yet.")
    else:
        _print_problems(verdict.problems)
    raise typer.Exit(0 if verdict.ok else 1)


def repair(
    yes: Annotated[bool, typer.Option("--yes", help="Mend. Without this, only list what would be done.")] = False,
    deep: DeepOption = False,
    forget_erasure: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Go on without this erasure's lost blocklist. Repeatable.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Mend what `verify` finds, and adopt a home that was moved, copied or restored."""
    from lakemill.pipeline import repairing, verifying
    from lakemill.pipeline.config_file import load_config

    loaded = load_config(config, overrides or ())
    with stdout_to_stderr():
        if yes:
            result = repairing.repair(loaded, deep, forget_erasure or ())
        else:
            found = verifying.verify(loaded, deep)
            result = repairing.Repaired(ok=found.ok, problems=found.problems)
    if as_json:
        print_json(result.model_dump())
    else:
        for heading, lines in (("Mended:", result.mended), ("Beyond recovery:", result.lost)):
            if lines:
                print(heading, *(f"- {line}" for line in lines), "", sep="\n")
        if result.problems:
            _print_problems(result.problems)
            print("These remain." if yes else "Nothing was changed. Add --yes to mend.")
        else:
            print("Nothing is wrong now." if result.mended or result.lost else "Nothing needs repair.")
    raise typer.Exit(1 if yes and not result.ok else 0)


def backup(
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A new or an empty folder.")],
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a consistent copy of a local home, also beside a running `stream`."""
    from rich.filesize import decimal

    from lakemill.pipeline.backup import back_up
    from lakemill.pipeline.config_file import load_config
    from lakemill.storage.home import Home

    with stdout_to_stderr():
        result = back_up(Home(load_config(config, overrides or ())), destination)
    if as_json:
        print_json(result.model_dump())
        return
    print(f"Copied {result.files:,} files, {decimal(result.bytes)}, to {result.destination}.")
    print("To restore it, copy it to where home should be, and run: lakemill repair --yes", *result.notes, sep="\n")


def _print_problems(problems: Sequence["Finding"]) -> None:
    for problem in problems[:_SHOWN]:
        print(f"{problem.what}\n  {problem.remedy}\n")
    if len(problems) > _SHOWN:
        print(f"There are {len(problems) - _SHOWN:,} more, which --json lists.\n")
