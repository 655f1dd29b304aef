"""Making a source's ledger from its rows, each of which names its input and its place there."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.config.sources import Source
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill_etl.ingestion.lake import place_of
from lakemill_etl.ingestion.ledger import InputProgress, Ledger
from lakemill_etl.streaming.position import blank_ledger
from lakemill_etl.tables.parts import PartFile, read_part
from lakemill_etl.tables.store import Tables


def configured(home: Home, name: str) -> Source | None:
    return next((source for source in home.config.sources if source.name == name and not source.indexed), None)


def ledger_from_rows(tables: Tables, name: str, raw: list[PartFile], rejects: list[PartFile]) -> Ledger:
    """Describe these rows. No file has a version in it, so each is read again; a topic goes on after its last row."""
    inputs = count_rows(tables, raw)
    holds: dict[str, list[str]] = {}
    for part in [*raw, *rejects]:
        rows = pa.concat_tables(read_part(tables.home.locate(part.uri), ["input", "position"]))
        lasts = rows.group_by("input").aggregate([("position", "max")]).to_pylist()
        holds[part.uri] = sorted(row["input"] for row in lasts)
        for row in lasts:
            item = inputs.get(row["input"], InputProgress())
            inputs[row["input"]] = item.model_copy(update={"offset": max(item.offset, row["position_max"] + 1)})
    source = configured(tables.home, name)
    if source and source.kafka:
        epochs = (int(found[1]) for each in inputs if (found := re.search(r"~(\d+)/\d+$", each)))
        rebuilt = {"epoch": max(epochs, default=1), "inputs": inputs, "rejects": rejects}
        return blank_ledger(source).model_copy(update=rebuilt)
    files = {each: item.model_copy(update={"offset": 0}) for each, item in inputs.items()}
    return Ledger(place=place_of(source) if source else "", inputs=files, holds=holds, rejects=rejects)


def count_rows(tables: Tables, raw: Iterable[PartFile]) -> dict[str, InputProgress]:
    """Count each input's rows in these files of `raw`. The digests are such as no reading gives."""
    inputs: dict[str, InputProgress] = {}
    for part in raw:
        for rows in read_part(tables.home.locate(part.uri), ["input", "text", "generation"]):
            sized = rows.set_column(1, "size", pc.binary_length(rows["text"]))
            totals = [("size", "count"), ("size", "sum"), ("generation", "max")]
            for row in sized.group_by("input").aggregate(totals).to_pylist():
                item = inputs.get(row["input"], InputProgress())
                inputs[row["input"]] = InputProgress(
                    digest=digest([item.digest, part.uri]),
                    generation=max(item.generation, row["generation_max"]),
                    accepted=item.accepted + row["size_count"],
                    text_bytes=item.text_bytes + row["size_sum"],
                )
    return inputs
