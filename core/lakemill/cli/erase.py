"""The `erase` command."""

from collections.abc import Sequence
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
    from lakemill.lineage.documents import DocumentRow, RejectRow
    from lakemill.pipeline.erasing import Erased

_ROWS_SHOWN = 30
_LIMITS = [
    "Existing weights have not forgotten: the affected versions, their checkpoints and their exports can still "
    "recite the text, and the tokenizer may hold its words. The next `lakemill run` replaces an affected champion.",
    "Your lake and your topics are untouched, and still hold whatever they held. lakemill will not ingest it again.",
]


def erase(
    doc: Annotated[str | None, typer.Option(metavar="ID_OR_KEY", help="A doc_id or a key.")] = None,
    origin: Annotated[str | None, typer.Option(metavar="GLOB", help="Files, partitions or single rows.")] = None,
    contains: Annotated[str | None, typer.Option(metavar="TEXT", help="Documents with exactly this text.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Erase. Without this, only list what would go.")] = False,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why; kept in the audit record.")] = "",
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="Documents whose metadata meets a condition.")
    ] = None,
) -> None:
    """Remove documents from every table, shard and report for good, and tag the versions that read them."""
    from lakemill.lineage.erasures import Selector
    from lakemill.pipeline import erasing

    options = {"doc": doc, "origin": origin, "contains": contains, "where": where}
    given = [Selector(kind, value) for kind, value in options.items() if value is not None]
    if len(given) > 1 or not (given or yes):
        raise UsageError("Give exactly one of --doc, --origin, --contains and --where.")
    selector = given[0] if given else None
    if selector and not selector.value.strip():
        raise UsageError(f"--{selector.kind} is blank. Name what to erase.")
    if contains and contains in reason:
        raise UsageError("--reason holds the text to erase, and would keep it in the audit record. Reword it.")

    home = open_home(config, overrides)
    with stdout_to_stderr():
        result = erasing.preview(home, selector) if selector and not yes else erasing.erase(home, selector, reason)
    if result.rows:
        result = result.model_copy(update={"notes": _LIMITS + result.notes})
    print_json(result.model_dump(mode="json")) if as_json else _print(result)


def _print(result: "Erased") -> None:
    if not result.rows:
        print("Nothing matches, so there is nothing to erase.")
        return
    counts = f"{result.documents:,} document{'s' * (result.documents != 1)}"
    counts += f" and {result.rejects:,} rejected row{'s' * (result.rejects != 1)}" if result.rejects else ""
    print(f"Erased {counts}, as erasure {result.erasure}:" if result.erased else f"This would erase {counts}:")
    _print_rows(result.rows)
    versions = ", ".join(map(str, result.affected_models))
    tagged = ", now tagged `erased` in MLflow" * result.erased
    print(f"\nAffected versions{tagged}: {versions}." if versions else "\nNo registered version has read them.")
    for each in result.unchecked:
        print(f"Version {each.version} cannot be checked, so it counts as affected. {each.reason}")
    if result.affected_variants:
        print(
            f"Affected variants, {'now' if result.erased else 'to be'} deleted: {', '.join(result.affected_variants)}."
        )
    if result.near_duplicates:
        print("\nThese near-duplicates remain. Erase them by doc_id if they should go too:")
        _print_rows(result.near_duplicates)
    print("", *result.notes, sep="\n")
    if not result.erased:
        print("\nNothing was changed. Add --yes to erase; that cannot be undone.")


def _print_rows(rows: Sequence["DocumentRow | RejectRow"]) -> None:
    from lakemill.cli.reports import print_table

    columns = ("doc_id", "source", "origin", "key")
    print_table(columns, ([getattr(row, name, None) or "" for name in columns] for row in rows[:_ROWS_SHOWN]))
    if len(rows) > _ROWS_SHOWN:
        print(f"and {len(rows) - _ROWS_SHOWN:,} more, which --json lists")
