"""Commands on the registry and its models."""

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
    open_home,
    print_json,
    stdout_to_stderr,
)
from lakemill.errors import UsageError

if TYPE_CHECKING:
    from lakemill.tracking.history import Event
    from lakemill.tracking.registry import Registry

app = typer.Typer(help="List, promote, roll back and export registered models.", no_args_is_help=True)

ReasonOption = Annotated[str, typer.Option(metavar="TEXT", help="Why; kept in the history.")]
VersionArgument = Annotated[str, typer.Argument(metavar="REF", help="A version number or an alias.")]


def _registry(config: Path, overrides: list[str] | None) -> "Registry":
    from lakemill.tracking.registry import Registry

    return Registry(open_home(config, overrides))


@app.command("list")
def list_versions(
    config: ConfigOption = DEFAULT_CONFIG, overrides: SetOption = None, as_json: JsonOption = False
) -> None:
    """List the registered versions."""
    from lakemill.cli.reports import print_table

    versions = _registry(config, overrides).versions()[::-1]
    if as_json:
        print_json(
            [
                {
                    "version": version.number,
                    "aliases": version.aliases,
                    "bits_per_byte": version.bits_per_byte,
                    "created": version.created.isoformat(timespec="seconds"),
                    "parent": int(version.tags["parent_version"]) if "parent_version" in version.tags else None,
                    "verdict": version.tags.get("gate.verdict"),
                    "mlflow_run_id": version.mlflow_run_id,
                }
                for version in versions
            ]
        )
    elif not versions:
        print("No versions yet. Train one with: lakemill run")
    else:
        rows = (
            (
                version.number,
                ", ".join(version.aliases),
                "" if version.bits_per_byte is None else f"{version.bits_per_byte:.4f}",
                version.tags.get("parent_version", ""),
                f"{version.created:%Y-%m-%d %H:%M}",
                version.tags.get("gate.verdict", "") + ", rolled back" * ("rolled_back" in version.tags),
            )
            for version in versions
        )
        print_table(("version", "aliases", "bits per byte", "parent", "created (UTC)", "gate"), rows)


@app.command()
def history(config: ConfigOption = DEFAULT_CONFIG, overrides: SetOption = None, as_json: JsonOption = False) -> None:
    """Show who changed the champion, when and why."""
    from lakemill.cli.reports import print_table
    from lakemill.tracking.history import History

    events = History(_registry(config, overrides)).events
    if as_json:
        print_json([event.model_dump(mode="json") for event in events])
    elif not events:
        print("No version has been champion yet.")
    else:
        rows = ((f"{e.when:%Y-%m-%d %H:%M}", e.action, e.previous or "", e.version, e.who, e.why) for e in events)
        print_table(("when (UTC)", "action", "from", "to", "who", "why"), rows)


@app.command()
def promote(
    ref: VersionArgument,
    reason: ReasonOption = "Promoted by hand.",
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a version the champion, whatever the gate said."""
    from lakemill.tracking.history import History

    registry = _registry(config, overrides)
    version = registry.resolve(ref)
    with History.locked(registry) as locked:
        event = locked.events[-1] if locked.champion == version.number else locked.promote(version.number, reason)
    _print_event(event, as_json)


@app.command()
def rollback(
    reason: ReasonOption = "Rolled back by hand.",
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Return to the version that was champion before."""
    from lakemill.tracking.history import History

    with History.locked(_registry(config, overrides)) as locked:
        event = locked.rollback(reason)
    _print_event(event, as_json)


def _print_event(event: "Event", as_json: bool) -> None:
    if as_json:
        print_json({"champion": event.version} | event.model_dump(mode="json"))
    else:
        print(
            f"Version {event.version} is the champion"
            + (f", after version {event.previous}." if event.previous else ".")
        )


@app.command()
def export(
    ref: VersionArgument,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a version as a Hugging Face folder."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already holds something. Name a new or empty folder.")
    registry = _registry(config, overrides)
    version = registry.resolve(ref)
    registry.export(version, folder)
    if as_json:
        print_json({"version": version.number, "folder": str(folder.absolute())})
    else:
        print(f"Wrote version {version.number} of {registry.name} to {folder}.")


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    model: ModelOption = "champion",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 64,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="The same seed gives the same text.")] = 0,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Continue a prompt."""
    with stdout_to_stderr():
        loading = extras.load("lakemill_serving.loading")
        loaded = loading.load_model(model, lambda: open_home(config, overrides).config, device=loading.best_device())
        generation = extras.load("lakemill_serving.lakemill_generation")
        text = generation.generate(loaded.model, loaded.tokenizer, prompt, max_tokens, temperature, seed)
    if as_json:
        print_json({"model": loaded.name, "version": loaded.version, "prompt": prompt, "text": text})
    else:
        # A model may emit anything, a terminal's escape codes included.
        print(prompt + "".join(c if c.isprintable() or c in "\n\t" else " " for c in text))
