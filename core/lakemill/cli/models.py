"""Commands on the registry and its models."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lakemill.cli import scoring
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
    from lakemill.registry.history import ChampionChange
    from lakemill.registry.registry import Registry, Version

app = typer.Typer(help="List, score, compare, promote, roll back and export models.", no_args_is_help=True)

ReasonOption = Annotated[str, typer.Option(metavar="TEXT", help="Why; kept in the history.")]
AllowErasedOption = Annotated[bool, typer.Option("--allow-erased", help="Even if the version is marked erased.")]
VersionArgument = Annotated[str, typer.Argument(metavar="REF", help="A version number or an alias.")]


def _registry(config: Path, overrides: list[str] | None) -> "Registry":
    from lakemill.registry.registry import Registry

    return Registry(open_home(config, overrides))


@app.command("list")
def list_versions(
    config: ConfigOption = DEFAULT_CONFIG, overrides: SetOption = None, as_json: JsonOption = False
) -> None:
    """List the registered versions."""
    from lakemill.cli.reports import print_table
    from lakemill.registry.history import ChampionHistory

    registry = _registry(config, overrides)
    versions = registry.versions()[::-1]
    if as_json:
        print_json([_row(version) for version in versions])
    elif not versions:
        print("No versions yet. Train one with: lakemill run")
    else:
        events = ChampionHistory(registry).events
        rows = (
            (
                version.number,
                ", ".join(version.aliases),
                "" if version.bits_per_byte is None else f"{version.bits_per_byte:.4f}",
                version.parent or "",
                f"{version.created:%Y-%m-%d %H:%M}",
                "yes" if version.erased else "no",
                _standing(version, events),
            )
            for version in versions
        )
        print_table(("version", "aliases", "bits per byte", "parent", "created (UTC)", "erased", "gate"), rows)


def _standing(version: "Version", events: list["ChampionChange"]) -> str:
    """Give the gate's verdict, and what last happened to the version if that has overtaken it."""
    verdict = version.tags.get("gate.verdict", "")
    for event in reversed(events):
        if event.action == "rollback" and event.previous == version.number:
            return f"{verdict}, then rolled back" if verdict == "promoted" else "rolled back"
        if event.action == "promote" and event.version == version.number and verdict != "promoted":
            return f"{verdict}, then promoted by hand" if verdict else "promoted by hand"
        if event.version == version.number:
            break
    return verdict


def _row(version: "Version") -> dict[str, Any]:
    return {
        "version": version.number,
        "aliases": version.aliases,
        "bits_per_byte": version.bits_per_byte,
        "created": version.created.isoformat(timespec="seconds"),
        "parent": version.parent,
        "verdict": version.tags.get("gate.verdict"),
        "mlflow_run_id": version.mlflow_run_id,
        "erased": version.erased,
    }


@app.command()
def show(
    ref: VersionArgument = "champion",
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show one version, with the gate's reason and the erasures that affect it."""
    from lakemill.cli.reports import print_table

    version = _registry(config, overrides).resolve(ref)
    facts = _row(version) | {"erasures": version.erasures, "reason": version.tags.get("gate.reason")}
    if as_json:
        print_json(facts)
        return
    facts |= {"aliases": ", ".join(version.aliases), "erasures": ", ".join(version.erasures)}
    facts["erased"] = "yes: it may recite erased documents" if version.erased else "no"
    print_table(None, [(name.replace("_", " "), value) for name, value in facts.items() if value])


app.command()(scoring.score)
app.command()(scoring.compare)


@app.command()
def history(config: ConfigOption = DEFAULT_CONFIG, overrides: SetOption = None, as_json: JsonOption = False) -> None:
    """Show who changed the champion, when and why."""
    from lakemill.cli.reports import print_table
    from lakemill.registry.history import ChampionHistory

    events = ChampionHistory(_registry(config, overrides)).events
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
    allow_erased: AllowErasedOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a version the champion, whatever the gate said."""
    from lakemill.registry.history import ChampionHistory

    registry = _registry(config, overrides)
    version = registry.resolve(ref)
    with ChampionHistory.locked(registry) as locked:
        if locked.champion == version.number:
            event = locked.events[-1]
        else:
            event = locked.promote(version.number, reason, allow_erased=allow_erased)
    _print_event(event, version, as_json)


@app.command()
def rollback(
    reason: ReasonOption = "Rolled back by hand.",
    allow_erased: AllowErasedOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Return to the version that was champion before."""
    from lakemill.registry.history import ChampionHistory

    registry = _registry(config, overrides)
    with ChampionHistory.locked(registry) as locked:
        event = locked.rollback(reason, allow_erased=allow_erased)
    _print_event(event, registry.resolve(str(event.version)), as_json)


def _print_event(event: "ChampionChange", champion: "Version", as_json: bool) -> None:
    if as_json:
        print_json({"champion": event.version} | event.model_dump(mode="json") | {"erased": champion.erased})
    else:
        print(
            f"Version {event.version} is the champion"
            + (f", after version {event.previous}." if event.previous else ".")
        )
        _print_mark(champion)


def _print_mark(version: "Version") -> None:
    if version.erased_warning:
        print(version.erased_warning)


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
        print_json({"version": version.number, "folder": str(folder.absolute()), "erased": version.erased})
    else:
        print(f"Wrote version {version.number} of {registry.name} to {folder}.")
        _print_mark(version)


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue, or with --chat the question.")],
    model: ModelOption = "champion",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 64,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="The same seed gives the same text.")] = 0,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    chat: Annotated[bool, typer.Option("--chat", help="Ask the prompt as a question, by the chat template.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="With --chat, a system prompt.")] = None,
) -> None:
    """Continue a prompt, or answer it."""
    from lakemill.chat.transcript import SYSTEM, USER, Message
    from lakemill.providers.loading import load_serving

    if system is not None and not chat:
        raise UsageError("--system is part of a conversation. Add --chat, or leave it out.")
    messages = [*([] if system is None else [Message(SYSTEM, system)]), Message(USER, prompt)]
    with stdout_to_stderr():
        serving, lazy = load_serving(), lambda: open_home(config, overrides).config
        ask = partial(serving.chat, model, lazy, messages) if chat else partial(serving.generate, model, lazy, prompt)
        result = ask(max_tokens=max_tokens, temperature=temperature, seed=seed)
    if as_json:
        print_json(result.model_dump())
    else:
        # A model may emit anything, a terminal's escape codes included.
        print(("" if chat else prompt) + "".join(c if c.isprintable() or c in "\n\t" else " " for c in result.text))
