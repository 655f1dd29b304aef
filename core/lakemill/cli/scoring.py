"""`models score` and `models compare`."""

import logging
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
from lakemill.errors import UsageError

if TYPE_CHECKING:
    from lakemill.storage.home import Home
    from lakemill.storage.suites import Suites

log = logging.getLogger(__name__)

_REF_HELP = "An alias, a version, a folder, a Hugging Face model id, or base: the model of model.from."


def score(
    ref: Annotated[str, typer.Argument(metavar="REF", help=_REF_HELP)],
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a model on the held-out text, the reference text and the tasks."""
    from lakemill.cli.reports import print_table
    from lakemill.providers.loading import load_serving

    with stdout_to_stderr():
        home = open_home(config, overrides)
        scores = load_serving().score(home, *_material(home), ref)
    if as_json:
        print_json(scores.model_dump())
        return
    bits = {"held-out text": scores.bits_per_byte}
    bits |= {f"source {name}": value for name, value in scores.by_source.items()} | {"reference text": scores.reference}
    rows = [(name, "bits per byte", value) for name, value in bits.items() if value is not None]
    rows += [(f"task {task}", *metric) for task, metrics in scores.tasks.items() for metric in metrics.items()]
    print_table(("on", "metric", scores.model), ((name, metric, f"{value:.4f}") for name, metric, value in rows))
    if scores.bits_per_byte is None:
        print("Held-out text is left out: nothing is curated and held out yet.")


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=f"The model to beat. {_REF_HELP}")],
    b: Annotated[str, typer.Argument(metavar="B", help="The challenger, named in the same way.")],
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the comparison page.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what the gate would say of B against A. No alias moves."""
    from lakemill.cli.reports import print_table
    from lakemill.providers.loading import load_serving
    from lakemill.storage.verdicts import CHECK_HEADINGS

    if html and (html.is_dir() or not html.parent.is_dir()):
        raise UsageError(f"Cannot write the page to {html}. Name a file in a folder that exists.")
    with stdout_to_stderr():
        home = open_home(config, overrides)
        judgement, page = load_serving().compare(home, *_material(home), a, b)
    if html:
        html.write_text(page, encoding="utf-8")
    if as_json:
        print_json(judgement.model_dump(mode="json"))
        return
    print_table(CHECK_HEADINGS, (check.cells() for check in judgement.checks))
    print(f"\n{'Passed' if judgement.passed else 'Refused'}. {judgement.reason}")
    for each in judgement.unchecked:
        print(f"  {each}")


def _material(home: "Home") -> tuple["Suites", list[str]]:
    """Read the suites and find the held-out documents, as they are now."""
    from lakemill.pipeline.suites import current_held_out_files, read_suites

    suites, held_out = read_suites(home), current_held_out_files(home)
    if not (suites.identity() or held_out):
        raise UsageError(
            "There is nothing to score on. Set evaluate.reference or evaluate.tasks, or hold documents out with: "
            "lakemill run --until curate"
        )
    for warning in suites.warnings:
        log.warning("%s", warning)
    return suites, held_out
