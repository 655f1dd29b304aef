"""Looking at data, and ingesting Kafka continuously."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from enum import StrEnum
from itertools import islice
from typing import Annotated, Any

import typer

from lakemill.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption, SetOption, open_home, print_json
from lakemill.errors import UsageError

app = typer.Typer(help="Look at files and tables.", no_args_is_help=True, rich_markup_mode=None)

LimitOption = Annotated[int | None, typer.Option("--limit", min=0, metavar="N", help="Print at most this many rows.")]


class TableName(StrEnum):
    raw = "raw"
    rejects = "rejects"
    curated = "curated"
    dropped = "dropped"


@app.command()
def preview(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A local file, or s3://bucket/key.")],
    text_field: Annotated[str, typer.Option(metavar="F", help="The field with the text; a.b is b inside a.")] = "text",
    join: Annotated[list[str] | None, typer.Option(metavar="F", help="A field to add to the text. Repeatable.")] = None,
    id_field: Annotated[str | None, typer.Option(metavar="F", help="The field with the key. [default: id]")] = None,
    metadata: Annotated[list[str] | None, typer.Option(metavar="F", help="A field to keep. Repeatable.")] = None,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="A condition that a row must meet.")] = None,
    format: Annotated[str, typer.Option(metavar="NAME", help="Such as jsonl, csv, text, lines or warc.")] = "auto",
    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Further files to read as text. Repeatable.")
    ] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="Such as cp1251 or shift_jis.")] = "auto",
    delimiter: Annotated[str, typer.Option(metavar="CHARACTER", help="For CSV.")] = "auto",
    quote: Annotated[str, typer.Option(metavar="CHARACTER", help="For CSV: around a cell, or none.")] = "auto",
    escape: Annotated[str, typer.Option(metavar="CHARACTER", help="For CSV: before an inner quote, or none.")] = "auto",
    kind: Annotated[str, typer.Option(metavar="NAME", help="text, or chat for conversations.")] = "text",
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print, as JSON Lines, what ingestion would make of one file. Needs no config and no Spark."""
    from pydantic import ValidationError

    from lakemill.config.sources import Source
    from lakemill.providers.loading import load_etl
    from lakemill.storage import locate

    texts = [text_field, *join] if join else text_field
    fields = {"text_field": texts, "id_field": id_field, "metadata": metadata or [], "where": where}
    reading = {"kind": kind, "format": format, "include": include or [], "encoding": encoding}
    csv = {"delimiter": delimiter, "quote": quote, "escape": escape}
    try:
        source = Source.model_validate({"name": "preview", "path": "/", **fields, **reading, **csv})
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
        subject = f"--{str(problem['loc'][0]).replace('_', '-')}" if problem["loc"] else "The file"
        raise UsageError(f"{subject} {message}.") from None
    _print_rows(load_etl().preview(locate(file), source), limit, as_json)


@app.command()
def dump(
    table: Annotated[TableName, typer.Argument(metavar="TABLE", help="raw, rejects, curated or dropped.")],
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a table as JSON Lines."""
    from lakemill.providers.loading import load_etl

    home = open_home(config, overrides)
    _print_rows(load_etl().dump(home, table.value), limit, as_json)


@app.command()
def report(config: ConfigOption = DEFAULT_CONFIG, overrides: SetOption = None, as_json: JsonOption = False) -> None:
    """Write the HTML data report of the latest curation, and print where it is."""
    from lakemill.providers.loading import load_etl

    home = open_home(config, overrides)
    file = load_etl().write_data_report(home)
    if as_json:
        print_json({"report": file.uri})
    else:
        print(file.uri)


def stream(config: ConfigOption = DEFAULT_CONFIG, overrides: SetOption = None, as_json: JsonOption = False) -> None:
    """Ingest the Kafka sources continuously. SIGTERM or Ctrl-C commits what has been read, and stops."""
    from lakemill.pipeline.verifying import check_before_work
    from lakemill.providers.loading import load_etl

    home = open_home(config, overrides, create=True)
    check_before_work(home, "the stream")
    counts = load_etl().stream(home)
    if as_json:
        print_json(counts.model_dump())


def _print_rows(rows: Iterable[Mapping[str, Any]], limit: int | None, as_one_list: bool) -> None:
    output, count = sys.stdout.buffer, 0
    try:
        for count, row in enumerate(islice(rows, limit), 1):
            line = json.dumps(row, ensure_ascii=False, default=lambda time: time.isoformat())
            # Python's splitlines, among others, would take these for the end of the line.
            line = line.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
            before = ("[" if count == 1 else ",") if as_one_list else ""
            output.write(f"{before}{line}\n".encode())
        if as_one_list:
            output.write(b"]\n" if count else b"[]\n")
        output.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
