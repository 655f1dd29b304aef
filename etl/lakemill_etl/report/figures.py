"""The report's numbers, from a run's outcomes, the `rejects` table and the shards' indexes."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from lakemill.errors import LakemillError
from lakemill.indexed.format import parse
from lakemill.indexed.sidecars import Sidecars
from lakemill.lineage.breakdown import FEW_VALUES, Value, kept_fields
from lakemill.storage.artifacts import Shard
from lakemill.storage.home import Home
from lakemill_etl.curation import rules
from lakemill_etl.curation.findings import SCORE_BINS, Scores, histogram, summed
from lakemill_etl.lineage.values import field_values
from lakemill_etl.tables.parts import read_part
from lakemill_etl.tables.store import Tables

_MOST_VALUES, _LARGEST_SHOWN = 10_000, 10
_THRESHOLD_STEP = SCORE_BINS // 10


@dataclass(frozen=True)
class Step:
    name: str
    left: int
    lost: int = 0


@dataclass(frozen=True)
class Share:
    value: str
    documents: int
    tokens: int


@dataclass(frozen=True)
class ScoreBin:
    low: float
    kept: int
    dropped: int


@dataclass(frozen=True)
class KeptShare:
    documents: float
    text: float


def score_bins(scores: Scores, dropped: int) -> list[ScoreBin]:
    """Divide each bin's rows between the sides of the threshold. The dropped ones are the lowest."""
    below = np.diff(np.minimum(np.cumsum([0, *scores.rows]), dropped)).tolist()
    return [ScoreBin(n / SCORE_BINS, scores.rows[n] - below[n], below[n]) for n in range(SCORE_BINS)]


def kept_at(scores: Scores) -> dict[float, KeptShare]:
    """Say what each of a few thresholds would keep."""
    rows, text = (np.cumsum(each[::-1])[::-1] / max(sum(each), 1) for each in (scores.rows, scores.text_bytes))
    return {n / SCORE_BINS: KeptShare(rows[n], text[n]) for n in range(_THRESHOLD_STEP, SCORE_BINS, _THRESHOLD_STEP)}


def rejections(tables: Tables) -> Counter[tuple[str, str]]:
    """Count the rows of `rejects` by source and reason."""
    sources, counts = {source.name for source in tables.home.config.sources}, Counter[tuple[str, str]]()
    for part in tables.parts(table) if (table := tables.find("rejects")) else []:
        for rows in read_part(tables.home.locate(part.uri), ["reason"]) if part.partition[0] in sources else ():
            for count in rows["reason"].value_counts().to_pylist():
                counts[part.partition[0], count["values"]] += count["counts"]
    return counts


def funnel(accepted: int, rejected: int, not_matching: int, dropped: Counter[str]) -> list[Step]:
    named = {*rules.ON_REQUEST, *rules.DUPLICATES, "contaminated", rules.LOW_QUALITY, rules.ONLY_BOILERPLATE}
    losses = {
        "After updates and exclusions": sum(dropped[reason] for reason in rules.ON_REQUEST),
        "After filters": sum(count for reason, count in dropped.items() if reason not in named),
        "After decontamination": dropped["contaminated"],
        "After boilerplate removal": dropped[rules.ONLY_BOILERPLATE],
        "After the quality filter": dropped[rules.LOW_QUALITY],
        "After exact duplicates": dropped["exact_duplicate"],
        "After near-duplicates": dropped["near_duplicate"],
    }
    steps = [Step("Rows read", accepted + rejected + not_matching)]
    steps += [Step("Chosen by where", accepted + rejected, not_matching)] if not_matching else []
    steps.append(Step("Accepted as documents", accepted, rejected))
    for name, lost in losses.items():
        if lost:
            steps.append(Step(name, steps[-1].left - lost, lost))
    return steps


def tokens_by_metadata(home: Home, snapshot_id: int | None, shards: list[Shard]) -> dict[str, list[Share]]:
    """Break the train split down by each metadata field, but for those that are nearly unique, such as a URL."""
    fields, shards, sidecars = kept_fields(home), [shard for shard in shards if shard.split == "train"], Sidecars(home)
    result = {}
    with suppress(LakemillError):  # the shards were freed by `gc`
        found = field_values(home, snapshot_id, shards, fields, _MOST_VALUES) if fields and shards else {}
        for field, values in found.items():
            documents, tokens = Counter[str](), Counter[str]()
            for prefix, codes in values.codes.items():
                documents += values.totals(codes)
                tokens += values.totals(codes, sidecars.index(prefix).lengths)
            shown = tokens.most_common(FEW_VALUES if len(tokens) <= FEW_VALUES else _LARGEST_SHOWN)
            result[field] = shares = [Share(Value.parsed(text).label, documents.pop(text), n) for text, n in shown]
            if documents:
                rest = tokens.total() - sum(share.tokens for share in shares)
                shares.append(Share(f"({len(documents):,} other values)", documents.total(), rest))
    return result


def token_lengths(home: Home, shards: list[Shard]) -> dict[int, int]:
    found = []
    for shard in shards:
        with suppress(FileNotFoundError):  # freed by `gc`
            index = parse(np.frombuffer(home.locate(f"{shard.prefix}.idx").read_bytes(), np.uint8))
            found.append(histogram(index.lengths))
    return summed(found)
