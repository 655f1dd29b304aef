"""The `experiment` and `reproduce` commands."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lakemill.cli.options import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    SetOption,
    open_home,
    print_json,
    stdout_to_stderr,
)

if TYPE_CHECKING:
    from lakemill.pipeline.experiments import ExperimentResult


def experiment(
    name: Annotated[str, typer.Argument(help="Names the variants, NAME-1 and so on, and their parent run in MLflow.")],
    vary: Annotated[list[str], typer.Option(metavar="KEY=V1,V2", help="The values to try, as YAML. Repeatable.")],
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="Train each combination with N seeds.")] = 1,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a variant for each combination of values, 64 runs at most, and rank them. Run it again to go on."""
    from lakemill.pipeline import experiments

    with stdout_to_stderr():
        result = experiments.experiment(name, config, overrides or [], vary, seeds)
    print_json(result.model_dump(mode="json")) if as_json else _print_ranking(result, config)


def _print_ranking(result: "ExperimentResult", config: Path) -> None:
    from lakemill.cli.reports import print_table

    print(f"\nExperiment {result.name}, on {result.documents:,} held-out documents:")
    print_table(result.headings(), (each.cells() for each in result.variants))
    for failure in result.failed:
        print(f"{failure.name} failed, with {json.dumps(failure.set)}: {failure.error}")
    print(f"\n{result.conclusion()}\nCurves: {result.page}\n\nTo adopt {result.variants[0].name}, set in {config}:")
    for override in result.adopt:
        print(f"  {override.replace('=', ': ', 1)}")
    words = ["lakemill", "run", *(("-c", str(config)) if config != DEFAULT_CONFIG else ())]
    words += [word for override in result.adopt for word in ("--set", override)]
    print(f"or for one run:\n  {shlex.join(words)}\nUntil the data or the champion changes, its training is cached.")


def reproduce(
    ref: Annotated[str, typer.Argument(metavar="VERSION", help="A version number or an alias.")],
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a version again from what it recorded, and say whether the weights are identical."""
    from lakemill.pipeline import reproducing

    with stdout_to_stderr():
        result = reproducing.reproduce(open_home(config, overrides), ref)
    if as_json:
        print_json(result.model_dump(mode="json"))
        return
    print(f"The weights are {'identical to' if result.identical else 'NOT those of'} version {result.version}.")
    if result.first_different_step:
        print(f"The loss first differs at step {result.first_different_step:,}.")
    print(*result.causes, f"Export: {result.export}", sep="\n")
