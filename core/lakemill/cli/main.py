"""The entry point: the command tree, logging, and how errors end a command."""

import logging
import os
import signal
import sys
from typing import Annotated

import typer

from lakemill import secrets
from lakemill.cli import (
    data,
    erase,
    experiments,
    infra,
    inspect,
    lineage,
    models,
    operate,
    pipeline,
    plan,
    recovery,
    serve,
    start,
)
from lakemill.cli.options import opened, print_json
from lakemill.errors import LakemillError
from lakemill.pipeline import failures
from lakemill.progress import console
from lakemill.startup import collect_less_often

app = typer.Typer(
    help="From a data lake and Kafka to a trained, registered language model. Start with `lakemill demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    start.init,
    start.demo,
    start.doctor,
    pipeline.run,
    pipeline.stage,
    pipeline.status,
    experiments.experiment,
    experiments.reproduce,
    data.stream,
    operate.up,
    operate.trigger,
    operate.gc,
    recovery.verify,
    recovery.repair,
    recovery.backup,
    erase.erase,
    plan.plan,
    models.generate,
    serve.serve,
):
    app.command()(command)
app.add_typer(data.app, name="data")
app.add_typer(models.app, name="models")
app.add_typer(lineage.app, name="trace")
app.add_typer(inspect.app, name="inspect")
app.add_typer(infra.app, name="infra")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"lakemill {version('lakemill')}")
        raise typer.Exit()


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


class _ConsoleHandler(logging.Handler):
    """Prints above any progress bar, and never a secret."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        message = secrets.scrub(record.getMessage())
        console.print(f"Warning: {message}" if warning else message, style="yellow" if warning else None)


def explain(cause: Exception) -> LakemillError:
    """Put the error that ended a command in words, naming a damaged file if one may be behind it."""
    from lakemill.pipeline.verifying import diagnose

    return (diagnose(opened[0], cause) if opened else None) or failures.explain(cause)


def main() -> None:
    collect_less_often()
    handler = _ConsoleHandler()
    for name in ("lakemill", "lakemill_etl", "lakemill_training", "lakemill_serving"):
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [handler], False
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that leases are released and children end
    try:
        app(prog_name="lakemill")
    except Exception as cause:
        error = explain(cause)
        console.print(f"Error: {error}", style="red")
        if "--json" in sys.argv[1:]:
            print_json({"status": "failed", "error": str(error)})
        sys.exit(error.exit_status)
