"""The `trace` commands."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lakemill.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption, SetOption, open_home, print_json

if TYPE_CHECKING:
    from lakemill.lineage.ancestry import ModelTrace
    from lakemill.lineage.breakdown import ValueUse

app = typer.Typer(help="Follow a document to the models that read it, and back.", no_args_is_help=True)

_VALUES_SHOWN = 60
_FATES = {
    "trained": "trained on",
    "in_dataset": "in the training data, but no registered version has read it",
    "held_out": "held out",
    "ingested": "ingested, and not yet curated",
}


@app.command()
def doc(
    name: Annotated[str, typer.Argument(metavar="ID_OR_KEY", help="A doc_id, a key, or an origin.")],
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show where a document came from, what became of it, and which steps of which versions read it."""
    from lakemill.cli.reports import print_table
    from lakemill.providers.loading import load_etl

    trace = load_etl().trace_document(open_home(config, overrides), name)
    if as_json:
        print_json(trace.model_dump(mode="json"))
        return
    rows = [("doc_id", trace.doc_id), ("key", trace.key), ("source", trace.source), ("origin", trace.origin)]
    rows.append(("metadata", json.dumps(trace.metadata, ensure_ascii=False) if trace.metadata else None))
    rows.append(("fate", _fate(trace.fate, trace.reason, trace.duplicate_of)))
    rows += [(name, f"{score:.3f}") for name, score in trace.scores.items()]
    if trace.removed_bytes:
        rows.append(("removed", f"{trace.removed_bytes:,} bytes of its text, as boilerplate or by filters: fineweb"))
    if trace.file_deleted:
        rows.append(("file", "deleted from the lake; its rows stay unless the source has on_delete: drop"))
    for other in trace.others[:20]:
        text = f", doc_id {other.doc_id}" if other.doc_id not in (None, trace.doc_id) else ""
        fate = _fate(other.fate, other.reason, other.duplicate_of)
        rows.append(("also", f"{other.source} {other.origin}: {fate}{text}"))
    rows.append(("", f"and {len(trace.others) - 20:,} more" if len(trace.others) > 20 else None))
    print_table(None, [row for row in rows if row[1] is not None])
    splits = {n: ", ".join(d.split for d in held) for n, held in groupby(trace.datasets, lambda d: d.version)}
    consumers, unknown = {m.version: m for m in trace.models}, {each.version: "unknown" for each in trace.unchecked}
    if versions := sorted(splits | consumers):
        print()
        steps = {number: _ranges(each.steps) for number, each in consumers.items()}
        parents = {number: ", ".join(map(str, each.inherited_from)) for number, each in consumers.items()}
        lines = (
            (n, splits.get(n) or unknown.get(n, "no"), parents.get(n, ""), steps.get(n) or unknown.get(n, "none"))
            for n in versions
        )
        print_table(("version", "in its dataset", "inherits it from", "steps that read it"), lines)
        if any(other.doc_id not in (None, trace.doc_id) for other in trace.others):
            print("These cover every text that has had this name. Trace a doc_id to follow one text.")
    if trace.variants:
        print(f"\nVariants that read it: {', '.join(trace.variants)}.")
    for each in trace.unchecked:
        print(f"Version {each.version} cannot be checked, so it counts as having read it. {each.reason}")


@app.command()
def step(
    number: Annotated[int, typer.Argument(metavar="N", help="Steps count from 1.")],
    model: Annotated[str, typer.Option(metavar="REF", help="A version number, an alias or a variant.")] = "champion",
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the documents of one training step, with the highest loss first."""
    from lakemill.cli.reports import print_table
    from lakemill.lineage.steps import trace_steps
    from lakemill.lineage.versions import traced
    from lakemill.providers.loading import name_documents
    from lakemill.registry.registry import Registry

    home = open_home(config, overrides)
    version, record = traced(Registry(home), model)
    [trace] = trace_steps(home, record, [number], name_documents)
    if as_json:
        print_json(({"version": version.number} if version else {"variant": model}) | trace.model_dump(mode="json"))
        return
    loss = "" if trace.loss is None else f": loss {trace.loss:.3f}" + ", a spike" * trace.spike
    loss += ", skipped" * trace.skipped
    whose = f"version {version.number}" if version else f"variant {model}"
    print(f"Step {number:,} of {whose}{loss}. It read {len(trace.documents):,} documents.")
    rows = (
        (
            "" if each.loss is None else f"{each.loss:.3f}",
            each.doc_id or "",
            each.source,
            each.origin or "",
            "(erased)" if each.erased else each.key or "",
            ", ".join(f"{span.start}-{span.start + span.tokens - 1}" for span in each.spans),
        )
        for each in trace.documents
    )
    print_table(("loss", "doc_id", "source", "origin", "key", "tokens"), rows)


@app.command("model")
def model_command(
    ref: Annotated[str, typer.Argument(metavar="REF", help="A version number, an alias or a variant.")] = "champion",
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="Break tokens down by this metadata field. Default: those with few values."),
    ] = None,
) -> None:
    """Show what a version was made from, and what changed since its parent."""
    from lakemill import extras
    from lakemill.cli.reports import print_table
    from lakemill.lineage.ancestry import trace_model
    from lakemill.lineage.breakdown import kept_fields
    from lakemill.providers.loading import load_etl
    from lakemill.registry.registry import Registry
    from lakemill.registry.retraining import default_recipe

    home = open_home(config, overrides)
    breaks_down = by or (kept_fields(home) and not extras.missing("etl"))
    trace = trace_model(Registry(home), ref, by or (), load_etl().field_values if breaks_down else None)
    if as_json:
        print_json(trace.model_dump(mode="json"))
        return
    print_table(None, [row for row in _model_facts(trace, default_recipe(home.config)) if row[1]])
    print()
    rows = (
        (name, *("" if count is None else f"{count:,}" for count in use.model_dump().values()))
        for name, use in trace.sources.items()
    )
    print_table(("source", "documents", "held out", "tokens", "tokens read"), rows)
    for field, uses in trace.metadata.items():
        _print_values(field, uses, with_ancestors=bool(trace.ancestors))
    if not by and (others := [field for field in kept_fields(home) if field not in trace.metadata]):
        print(f"\nNot broken down: {', '.join(others)}. Ask for one with --by.")
    if changes := trace.changes:
        counts = f"{changes.documents_added:,} documents added, {changes.documents_removed:,} removed"
        print(f"\nSince version {changes.against}: {counts}.")
        for key, (before, after) in changes.config.items():
            print(f"  {key}: {json.dumps(before)} to {json.dumps(after)}")


def _print_values(field: str, uses: Sequence["ValueUse"], *, with_ancestors: bool) -> None:
    from lakemill.cli.reports import print_table

    columns = (field, "documents", "tokens", "tokens read", "read by ancestors")[: 5 if with_ancestors else 4]
    rows = (
        [use.label, *(f"{n:,}" for n in (use.documents, use.tokens, use.consumed_tokens, use.inherited_tokens))]
        for use in uses[:_VALUES_SHOWN]
    )
    print()
    print_table(columns, (row[: len(columns)] for row in rows))
    if len(uses) > _VALUES_SHOWN:
        print(f"and {len(uses) - _VALUES_SHOWN:,} more, which --json lists")


def _model_facts(trace: "ModelTrace", defaults: dict[str, Any]) -> list[tuple[str, str]]:
    chosen = [
        f"{section}.{key}={json.dumps(value)}"
        for section, values in trace.config.items()
        for key, value in values.items()
        if value != defaults.get(section, {}).get(key)
    ]
    snapshots = f"{trace.table} at snapshot {trace.snapshot_id}, from raw at snapshot {trace.raw_snapshot_id}"
    return [
        ("variant", trace.variant) if trace.variant else ("version", f"{trace.version} {', '.join(trace.aliases)}"),
        ("ancestors", ", ".join(map(str, trace.ancestors)) or "none"),
        ("branched", f"after step {trace.parent_step:,} of version {trace.ancestors[0]}" if trace.parent_step else ""),
        ("erasures", " ".join(trace.erasures)),
        ("made by", f"run {trace.run_id}, lakemill {trace.lakemill_version}"),
        ("data", snapshots if trace.snapshot_id else ""),
        *((f"offsets of {name}", json.dumps(offsets)) for name, offsets in trace.kafka_offsets.items()),
        ("training", f"{trace.steps:,} steps, {trace.tokens:,} tokens"),
        ("loss spikes", _ranges(trace.spikes)),
        ("skipped steps", _ranges(trace.skipped_steps)),
        ("config", " ".join(chosen) or "the defaults"),
    ]


def _fate(fate: str, reason: str | None, duplicate_of: str | None) -> str:
    return _FATES.get(fate, fate) + (f" of {duplicate_of}" if duplicate_of else "") + (f" ({reason})" if reason else "")


def _ranges(steps: Sequence[int], most: int = 40) -> str:
    """Write steps as ranges: 1, 2, 3, 7 as "1-3, 7"."""
    groups = [[n for _, n in group] for _, group in groupby(enumerate(steps), lambda pair: pair[1] - pair[0])]
    shown = [str(group[0]) if len(group) == 1 else f"{group[0]}-{group[-1]}" for group in groups[:most]]
    return ", ".join(shown) + (f" and {sum(map(len, groups[most:])):,} more" if len(groups) > most else "")
