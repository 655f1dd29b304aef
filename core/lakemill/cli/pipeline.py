"""Commands that run a pipeline and show its runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lakemill.cli.options import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    ParentOption,
    SetOption,
    VariantOption,
    open_home,
    print_json,
    stdout_to_stderr,
)
from lakemill.errors import LakemillError, UsageError
from lakemill.pipeline.graph import stage_named
from lakemill.progress import console

if TYPE_CHECKING:
    from lakemill.pipeline.runs import Run, RunResult

UntilOption = Annotated[str | None, typer.Option(metavar="STAGE", help="End the run with this stage.")]
ForceOption = Annotated[list[str] | None, typer.Option(metavar="STAGE", help="Ignore this stage's cache. Repeatable.")]
_RECENT_RUNS = 20
_EDITED = (
    "The config file has changed since this run began, but a run keeps the config that `prepare` pinned. To use the "
    "new one, clear the run from `prepare`, with its downstream tasks, or start a new run."
)


def run(
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    until: UntilOption = None,
    force: ForceOption = None,
    as_json: JsonOption = False,
    variant: VariantOption = None,
    parent: ParentOption = None,
) -> None:
    """Run the pipeline here. Finished work is reused."""
    from lakemill.cli.reports import print_closing_summary

    result = run_pipeline(config, overrides, until, force, as_json, variant, parent)
    if as_json:
        print_json(result.model_dump(mode="json"))
    else:
        print_closing_summary(result, config)


def run_pipeline(
    config: Path,
    overrides: list[str] | None,
    until: str | None,
    force: list[str] | None,
    as_json: bool,
    variant: str | None = None,
    parent: str | None = None,
) -> "RunResult":
    """Run the graph here and return the result, or end the command if the run fails."""
    from lakemill.pipeline.runner import run_stages
    from lakemill.pipeline.runs import new_run_id

    with stdout_to_stderr():
        result, error = run_stages(_begin(config, overrides or [], new_run_id(), until, force or [], variant, parent))
    if error:
        failed = next(name for name, stage in result.stages.items() if stage.status == "failed")
        console.print(f"Error in {failed}: {error}", style="red")
        if as_json:
            print_json(result.model_dump(mode="json"))
        raise typer.Exit(error.exit_status)
    return result


def _begin(
    file: Path,
    overrides: list[str],
    run_id: str,
    until: str | None,
    force: list[str],
    variant: str | None,
    parent: str | None,
    of_form: list[str] | None = None,
) -> "Run":
    """Begin a run. If it has a form, only that sets a variant apart: the other overrides are then production's too."""
    from lakemill.pipeline.config_file import file_id, load_config
    from lakemill.pipeline.engine import begin_run
    from lakemill.pipeline.variants import as_variant, production_config

    config, trial = load_config(file, [*overrides, *(of_form or ())]), None
    if variant is not None:
        production = production_config(file, overrides) if of_form is None else load_config(file, overrides)
        config, trial = as_variant(variant, config, production, parent)
    elif parent:
        raise UsageError(
            "Only a variant can choose its parent: production continues from the champion. Name a variant."
        )
    return begin_run(config, run_id, until, force, variant=trial, config_file_id=file_id(file))


def stage(
    name: Annotated[str, typer.Argument(help="The stage. `prepare` begins a run, and pins the config for the rest.")],
    run_id: Annotated[str, typer.Option(metavar="ID", help="Any text that names the run.")],
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    until: UntilOption = None,
    force: ForceOption = None,
    as_json: JsonOption = False,
    form: Annotated[str, typer.Option(metavar="JSON", help="The trigger form's values, for `prepare`.")] = "{}",
) -> None:
    """Run one stage of a run, as an orchestrator does."""
    from lakemill.orchestration import trigger_form
    from lakemill.pipeline.config_file import file_id, load_config
    from lakemill.pipeline.engine import rejoin_run, run_stage
    from lakemill.pipeline.runs import StageResult

    chosen, overrides, filled = stage_named(name), overrides or [], trigger_form.parse(form)
    if not chosen.begins_run and (until or force or filled):
        raise UsageError("--until, --force and --form are settled when a run begins. Give them to the stage `prepare`.")
    with stdout_to_stderr():
        if chosen.begins_run:
            forced, variant, parent = map(filled.get, trigger_form.OF_THE_RUN)
            force = [*(force or ()), *filter(None, [forced])]
            current = _begin(
                config, overrides, run_id, until, force, variant, parent, trigger_form.overrides_of(filled)
            )
        else:
            current = rejoin_run(load_config(config, overrides), run_id)
        try:
            record = run_stage(current, chosen)
        except LakemillError as error:
            if current.spec.config_file_id in (None, file_id(config)):
                raise
            raise type(error)(f"{error}\n{_EDITED}") from error
    if as_json:
        print_json({"run_id": run_id, "stage": name} | StageResult.of(record).model_dump(mode="json"))


def status(
    run_id: Annotated[str | None, typer.Argument(help="Show this run's stages.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show recent runs and Kafka lag, or one run's stages."""
    from lakemill.cli.reports import print_run, print_runs
    from lakemill.pipeline.runs import Run
    from lakemill.providers.loading import load_etl

    home = open_home(config, overrides)
    if run_id is not None:
        result = Run.open(home, run_id).result()
        print_json(result.model_dump(mode="json")) if as_json else print_run(result)
        return
    results = [stored.result() for stored in Run.newest_first(home)[:_RECENT_RUNS]]
    lag: dict[str, int] = {}
    if any(source.kafka for source in home.config.sources):
        try:
            lag = load_etl().kafka_lag(home)
        except LakemillError as error:
            console.print(f"Warning: Kafka lag is unknown. {error}", style="yellow")
    if as_json:
        print_json({"runs": [result.model_dump(mode="json") for result in results], "kafka_lag": lag})
    else:
        print_runs(results, lag)
