"""`lakemill inspect`: looking inside a model. Each command prints its numbers and writes a page."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Annotated, Any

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
    _inspect("attention", model, config, overrides, out, as_json, prompt=prompt, heads=head)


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
    _inspect("attribution", model, config, overrides, out, as_json, prompt=prompt, answer=answer, against=against)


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
    task = {"clean": clean, "corrupted": corrupted, "answer": answer, "against": against}
    _inspect("patch", model, config, overrides, out, as_json, **task, over=over, path_to=path_to, noise=noise)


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
    _inspect(
        "heads", model, config, overrides, out, as_json, patterns=pattern, prompts=prompt, target=matrix, seed=seed
    )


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
    _inspect("ioi", model, config, overrides, out, as_json, prompts=prompts, threshold=threshold, seed=seed)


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
    _inspect("ccs", model, config, overrides, out, as_json, pairs=pairs, seed=seed)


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
    arguments = {"component": component, "prompts": prompts, "position": position, "seed": seed}
    _inspect("swap_graph", model, config, overrides, out, as_json, **arguments)


def _inspect(
    method: str, model: str, config: Path, overrides: list[str] | None, out: Path, as_json: bool, /, **arguments: Any
) -> None:
    from lakemill.config.loading import load_config

    # Checked first, since some methods take minutes.
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir() or not out.parent.is_dir():
        raise UsageError(f"Cannot write the page to {out}. Give --out the name of an .html file in an existing folder.")
    with stdout_to_stderr():
        function = getattr(extras.load("lakemill_serving.interpret"), method)
        report = function(model, config=partial(load_config, config, overrides or ()), **arguments)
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


def _read_matrix(path: Path) -> Any:
    try:
        matrix = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give --target a JSON file.") from None
    except ValueError:
        matrix = None
    if not isinstance(matrix, list):
        raise UsageError(f"{path} is not a JSON matrix. Write one row for each token, as in [[0, 0], [1, 0]].")
    return matrix
