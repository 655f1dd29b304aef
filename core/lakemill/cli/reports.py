"""Results as people read them: tables and summaries on standard output."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lakemill.cli.options import DEFAULT_CONFIG
from lakemill.pipeline.graph import UPKEEP_HEADING
from lakemill.wording import counted, some_files

if TYPE_CHECKING:
    from lakemill.pipeline.runs import RunResult

_COLOURS = {"succeeded": "green", "ran": "green", "ok": "green", "failed": "red", "running": "cyan"}


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, show_header=header is not None, pad_edge=False)
    cells = [[Text(str(cell), style=_COLOURS.get(str(cell), "")) for cell in row] for row in rows]
    titles = header or [""] * len(cells[0])
    for position, title in enumerate(titles, start=1):
        table.add_column(title, no_wrap=position < len(titles), overflow="fold")
    for row in cells:
        table.add_row(*row)
    console = Console()
    if console.is_terminal:
        console.print(table)
        return
    console.width = 10_000  # a pipe gets each row on one line
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_run(result: "RunResult") -> None:
    print(f"Run {result.run_id}: {result.status}, started {result.started:%Y-%m-%d %H:%M:%S} UTC")
    rows = ((name, stage.status, f"{stage.seconds:.1f}", stage.summary) for name, stage in result.stages.items())
    print_table(("stage", "status", "seconds", "result"), rows)


def print_runs(results: Sequence["RunResult"], lag: Mapping[str, int]) -> None:
    if results:
        rows = ((r.run_id, f"{r.started:%Y-%m-%d %H:%M}", r.status, _gist(r)) for r in results)
        print_table(("run", "started (UTC)", "status", "result"), rows)
    else:
        print("No runs yet. Start one with: lakemill run")
    for source, behind in lag.items():
        print(f"Kafka lag of {source}: {behind:,} offsets")


def _gist(result: "RunResult") -> str:
    """Sum a run up in the words of its last stage that had something to do, or a reason not to."""
    who = f"variant {result.variant}, " if result.variant else ""
    for name, stage in reversed(result.stages.items()):
        if stage.status == "running":
            return who + name
        if stage.summary and (stage.status != "skipped" or ("reason" in stage.outputs and not who)):
            return f"{who}{name}: {stage.summary.splitlines()[0]}"
    return ""


def print_closing_summary(result: "RunResult", config: Path) -> None:
    seconds = sum(stage.seconds for stage in result.stages.values())
    print(f"\nRun {result.run_id}: {result.status} in {seconds:.0f} s")
    if facts := _facts(result):
        print_table(None, [(f"  {name}", value) for name, value in facts.items()])
    flag = "" if config == DEFAULT_CONFIG else f" -c {shlex.quote(str(config))}"
    steps = [(f"status {result.run_id}", "each stage's result")]
    if result.variant and result.stages["register"].outputs.get("mlflow_run_id"):
        steps = [
            (f"models compare champion {result.variant}", "what the gate would say"),
            (f'generate "The" --model {result.variant}', "text from the variant"),
        ]
    elif result.stages["promote"].outputs.get("champion"):
        steps = [
            ('generate "The"', "text from the champion"),
            ("models list", "the versions"),
            ("up", "Airflow and the MLflow UI"),
        ]
    print("\nNext:")
    print_table(None, [(f"  lakemill {command}{flag}", f"# {gives}") for command, gives in steps])


def _facts(result: "RunResult") -> dict[str, str]:
    outputs = {name: stage.outputs for name, stage in result.stages.items()}
    facts = _data_facts(outputs)
    if shards := outputs["tokenize"].get("shards"):
        tokens = [sum(s["tokens"] for s in shards if s["split"] == split) for split in ("train", "validation")]
        facts["tokens"] = f"{tokens[0]:,} for training, {tokens[1]:,} held out"
    if recovery := outputs["prepare"].get("recovery"):
        facts["recovery"] = recovery
    if "loss" in (train := outputs["train"]):
        facts["loss"] = f"{train['loss']:.3f} after {train['steps']:,} steps"
        facts |= {"start": train["start"]} if train.get("start") else {}
    elif train:
        facts["not trained"] = train["reason"]
    if "loss" in (evaluate := outputs["evaluate"]):
        facts["held out"] = f"loss {evaluate['loss']:.3f}, {evaluate['bits_per_byte']:.3f} bits per byte"
    if scores := result.stages["evaluate"].summary.partition("; ")[2] if "loss" in evaluate else "":
        facts["scores"] = scores
    if result.variant:
        facts["variant"] = f"{result.variant}, in {train['export']}" if "export" in train else result.variant
    return facts | _registry_facts(result)


def _registry_facts(result: "RunResult") -> dict[str, str]:
    outputs, facts = {name: stage.outputs for name, stage in result.stages.items()}, {}
    if "version" in (register := outputs["register"]):
        facts["version"] = f"{register['version']} of {register['model']}, in {register['tracking_uri']}"
    if champion := outputs["promote"].get("champion"):
        facts["champion"] = f"version {champion}. {result.stages['promote'].summary}"
    elif "version" in register and outputs["promote"]:
        facts["champion"] = f"none. {result.stages['promote'].summary}"
    if unchecked := outputs["promote"].get("unchecked"):
        facts["unchecked"] = "; ".join(unchecked)
    if upkeep := result.stages["prepare"].summary.partition(UPKEEP_HEADING)[2]:
        facts["upkeep"] = upkeep
    return facts


def _data_facts(outputs: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Say how many documents there are, and where they differ from what the sources hold."""
    facts = {}
    if curate := outputs["curate"]:
        facts["documents"] = f"{curate['kept']:,} kept of {curate['input']:,}"
        if filters := curate.get("quality"):
            facts["quality"] = "; ".join(map(_quality, filters))
        if removed := curate.get("boilerplate_bytes"):
            facts["boilerplate"] = f"{removed:,} bytes removed; `lakemill data report` shows the commonest"
    if rejected := sum(outputs[name].get("rejected", 0) for name in ("ingest_lake", "ingest_stream")):
        facts["rejected"] = f"{rejected:,} rows; `lakemill data dump rejects` lists them"
    if left_out := sum(outputs[name].get("not_matching", 0) for name in ("ingest_lake", "ingest_stream")):
        facts["left out"] = f"{left_out:,} rows that do not meet their source's `where`"
    if (lake := outputs["ingest_lake"]).get("skipped"):
        facts["skipped"] = f"{some_files(lake['skipped_files'], lake['skipped'])}; `lakemill data report` lists more"
    if lake.get("vanished"):
        files, rows = some_files(lake["vanished_files"], lake["vanished"]), counted(lake["vanished_rows"], "row")
        facts["deleted"] = f"{files}, with {rows} still in training; set on_delete: drop to remove such rows"
    if warnings := [warning for each in outputs.values() for warning in each.get("warnings", ())]:
        facts["warning"] = " ".join(warnings)
    return facts


def _quality(applied: Mapping[str, Any]) -> str:
    against = " against the lake" * applied["against_lake"]
    how = (
        f"by {applied['model']}"
        if applied["model"]
        else f"accuracy {applied['accuracy']:.1%}{against} on unseen examples"
    )
    return f"{', '.join(applied['sources'])} kept from a score of {applied['min_score']:.3g}, {how}"
