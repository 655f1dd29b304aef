"""The report's numbers, from a run's outcomes, the `rejects` table and the shards' indexes."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from lakemill.indexed.format import parse
from lakemill.storage.artifacts import Shard
from lakemill.storage.home import Home
from lakemill_etl.curation import rules
from lakemill_etl.curation.findings import histogram, summed
from lakemill_etl.tables.parts import read_part
from lakemill_etl.tables.store import Tables


@dataclass(frozen=True)
class Step:
    name: str
    left: int
    lost: int = 0


def rejections(tables: Tables) -> Counter[tuple[str, str]]:
    """Count the rows of `rejects` by source and reason."""
    sources, counts = {source.name for source in tables.home.config.sources}, Counter[tuple[str, str]]()
    for part in tables.parts(table) if (table := tables.find("rejects")) else []:
        for rows in read_part(tables.home.locate(part.uri), ["reason"]) if part.partition[0] in sources else ():
            for count in rows["reason"].value_counts().to_pylist():
                counts[part.partition[0], count["values"]] += count["counts"]
    return counts


def funnel(accepted: int, rejected: int, dropped: Counter[str]) -> list[Step]:
    named = {*rules.ON_REQUEST, *rules.DUPLICATES, "contaminated"}
    losses = {
        "After updates and exclusions": sum(dropped[reason] for reason in rules.ON_REQUEST),
        "After filters": sum(count for reason, count in dropped.items() if reason not in named),
        "After decontamination": dropped["contaminated"],
        "After exact duplicates": dropped["exact_duplicate"],
        "After near-duplicates": dropped["near_duplicate"],
    }
    steps = [Step("Rows read", accepted + rejected), Step("Accepted as documents", accepted, rejected)]
    for name, lost in losses.items():
        if lost:
            steps.append(Step(name, steps[-1].left - lost, lost))
    return steps


def token_lengths(home: Home, shards: list[Shard]) -> dict[int, int]:
    found = []
    for shard in shards:
        with suppress(FileNotFoundError):  # freed by `gc`
            index = parse(np.frombuffer(home.locate(f"{shard.prefix}.idx").read_bytes(), np.uint8))
            found.append(histogram(index.lengths))
    return summed(found)
