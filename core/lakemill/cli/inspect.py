"""`lakemill inspect`: looking inside a model. Each command prints its numbers and writes a page."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lakemill import extras
from lakemill.cli.options import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    ModelOption,
    SetOption,
    print_json,
    stdout_to_stderr,
)
from lakemill.errors import UsageError

if TYPE_CHECKING:
    from lakemill.providers.serving import Inspection, Interpreter, LazyConfig, Rows

log = logging.getLogger(__name__)

app = typer.Typer(
    help="Look inside a model: attention, attribution, patching, circuits and probes.", no_args_is_help=True
)

Prompt = Annotated[str, typer.Argument(help="The text that the model reads.")]
Out = Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="Where to write the HTML page.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Seeds everything random.")]
_ANSWER = typer.Option(metavar="TOKEN", help="The right next token, with its leading space: ' Mary'.")
_AGAINST = typer.Option(metavar="TOKEN", help="The wrong token to compare it with.")


@app.command()
def attention(
    prompt: Prompt,
    head: Annotated[list[str] | None, typer.Option(metavar="LAYER.HEAD", help="Only this head. Repeatable.")] = None,
    model: ModelOption = "champion",
    out: Out = Path("inspect-attention.html"),
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
) -> None:
    """Show where each head looks, over a prompt's tokens."""
    with _inspecting(out) as methods:
        found = methods.attention(model, prompt, heads=head or (), config=_lazy(config, overrides))
    _show(found, out, as_json)


@app.command()
def attribution(
    prompt: Prompt,
    answer: Annotated[str, _ANSWER],
    against: Annotated[str, _AGAINST],
    model: ModelOption = "champion",
    out: Out = Path("inspect-attribution.html"),
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
) -> None:
    """Split a logit difference into each head's and MLP's direct contribution."""
    with _inspecting(out) as methods:
        found = methods.attribution(model, prompt, answer=answer, against=against, config=_lazy(config, overrides))
    _show(found, out, as_json)


@app.command()
def patch(
    clean: Annotated[list[str], typer.Option(metavar="TEXT", help="A prompt that leads to the answer. Repeatable.")],
    corrupted: Annotated[list[str], typer.Option(metavar="TEXT", help="One of the same length that does not.")],
    answer: Annotated[list[str], _ANSWER],
    against: Annotated[list[str], _AGAINST],
    over: Annotated[
        list[str] | None, typer.Option(metavar="WHAT", help="residual, heads or mlps. Repeatable; all by default.")
    ] = None,
    path_to: Annotated[
        list[str] | None,
        typer.Option(metavar="RECEIVER", help="Path patching, to logits or to head inputs such as 9.9:q. Repeatable."),
    ] = None,
    noise: Annotated[
        bool, typer.Option("--noise", help="Put corrupted activations into the clean run, instead of the reverse.")
    ] = False,
    model: ModelOption = "champion",
    out: Out = Path("inspect-patch.html"),
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
) -> None:
    """Find the activations and paths that carry the difference between two prompts."""
    with _inspecting(out) as methods:
        found = methods.patch(
            model,
            clean,
            corrupted,
            answer=answer,
            against=against,
            over=over or (),
            path_to=path_to or (),
            noise=noise,
            config=_lazy(config, overrides),
        )
    _show(found, out, as_json)


@app.command()
def heads(
    pattern: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="previous_token, duplicate_token or induction. Repeatable; all by default."),
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Score on this, not on random tokens. Repeatable.")
    ] = None,
    target: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own pattern: a JSON matrix of 0 and 1 over the prompt.")
    ] = None,
    seed: Seed = 0,
    model: ModelOption = "champion",
    out: Out = Path("inspect-heads.html"),
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
) -> None:
    """Detect previous-token, duplicate-token and induction heads, or heads with a pattern of your own."""
    matrix = _read_matrix(target) if target else None
    with _inspecting(out) as methods:
        found = methods.heads(
            model,
            patterns=pattern or (),
            prompts=prompt or (),
            target=matrix,
            seed=seed,
            config=_lazy(config, overrides),
        )
    _show(found, out, as_json)


@app.command()
def ioi(
    prompts: Annotated[int, typer.Option(metavar="N", help="How many sentences to search on.")] = 48,
    threshold: Annotated[
        float, typer.Option(metavar="SHARE", help="The least effect on the logit difference that admits a head.")
    ] = 0.02,
    seed: Seed = 0,
    model: ModelOption = "champion",
    out: Out = Path("inspect-ioi.html"),
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
) -> None:
    """Recover the circuit that finds a sentence's indirect object."""
    with _inspecting(out) as methods:
        found = methods.ioi(model, prompts=prompts, threshold=threshold, seed=seed, config=_lazy(config, overrides))
    _show(found, out, as_json)


@app.command()
def ccs(
    pairs: Annotated[Path, typer.Argument(help="JSON Lines or CSV with the fields positive, negative and label.")],
    seed: Seed = 0,
    model: ModelOption = "champion",
    out: Out = Path("inspect-ccs.html"),
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
) -> None:
    """Probe each layer for truth without labels, beside zero-shot and supervised baselines."""
    with _inspecting(out) as methods:
        found = methods.ccs(model, _rows(pairs), seed=seed, config=_lazy(config, overrides))
    _show(found, out, as_json)


@app.command("swap-graph")
def swap_graph(
    component: Annotated[str, typer.Argument(help="A head, such as 9.9, or an MLP, such as mlp3.")],
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="JSON Lines or CSV: prompt, and its features. By default, generated sentences."
        ),
    ] = None,
    position: Annotated[int, typer.Option(metavar="N", help="The token at which to swap; -1 is the last.")] = -1,
    seed: Seed = 0,
    model: ModelOption = "champion",
    out: Out = Path("inspect-swap-graph.html"),
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
) -> None:
    """Group prompts by what one component says about them, and match the groups to their features."""
    with _inspecting(out) as methods:
        rows = _rows(prompts) if prompts else None
        found = methods.swap_graph(
            model, component, prompts=rows, position=position, seed=seed, config=_lazy(config, overrides)
        )
    _show(found, out, as_json)


@contextmanager
def _inspecting(out: Path) -> Iterator["Interpreter"]:
    """Load the methods, after checking that the page can be written: some of them take minutes."""
    from lakemill.providers.loading import load_serving

    if out.suffix.lower() not in (".html", ".htm") or out.is_dir() or not out.parent.is_dir():
        raise UsageError(f"Cannot write the page to {out}. Give --out the name of an .html file in an existing folder.")
    with stdout_to_stderr():
        yield load_serving().interpreter()


def _rows(file: Path) -> "Rows":
    """Read a file as ingestion does. Without the `etl` extra the methods get its path, and take plain files only."""
    from lakemill.providers.loading import load_etl
    from lakemill.providers.serving import NamedRow
    from lakemill.storage import locate

    if extras.missing("etl"):
        return file
    return [NamedRow(f"{file} line {line}", fields) for line, fields in load_etl().read_records(locate(file))]


def _lazy(config: Path, overrides: list[str] | None) -> "LazyConfig":
    from lakemill.pipeline.config_file import load_config

    return partial(load_config, config, overrides or ())


def _show(report: "Inspection", out: Path, as_json: bool) -> None:
    """Write the page, and print the numbers."""
    for warning in report.warnings:
        log.warning("%s", warning)
    page = out.absolute()
    try:
        page.write_text(report.to_html(), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write the page to {out}: {error.strerror}. Choose another --out.") from None
    if as_json:
        print_json(report.to_dict() | {"page": str(page)})
    else:
        print(f"{report}\nPage: {page}")


def _read_matrix(path: Path) -> list[list[float]]:
    try:
        matrix = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give --target a JSON file.") from None
    except ValueError:
        matrix = None
    if not isinstance(matrix, list):
        raise UsageError(f"{path} is not a JSON matrix. Write one row for each token, as in [[0, 0], [1, 0]].")
    return matrix
