"""Filling in the report's template, which escapes everything."""

import re
from collections import Counter
from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined

from lakemill.errors import UsageError
from lakemill.pipeline.runs import Run
from lakemill.storage import Location
from lakemill.storage.artifacts import Tokenized
from lakemill.storage.home import DATA_REPORT, Home
from lakemill.storage.outcome import Outcome
from lakemill_etl.curation import rules
from lakemill_etl.curation.excerpts import excerpts
from lakemill_etl.curation.result import CurationResult
from lakemill_etl.ingestion.result import LakeIngested
from lakemill_etl.report import figures
from lakemill_etl.tables.store import Tables

_EXCERPT_CHARACTERS = 400
_UNSEEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def write_latest(home: Home) -> Location:
    """Report on the newest production run that got through curation."""
    for run in Run.of_production(home):
        outcomes = {name: record.outcome for name, record in run.records().items() if record.done}
        if CurationResult.stage in outcomes:
            file = home.reports / DATA_REPORT
            file.write_bytes(render(home, outcomes).encode())
            return file
    raise UsageError(
        f'Pipeline "{home.config.name}" has curated nothing yet. Start with: lakemill run --until tokenize'
    )


def render(home: Home, outcomes: Mapping[str, Outcome]) -> str:
    """Render the page for a run's outcomes by stage, of which `curate` is required."""
    curated, tables = outcomes[CurationResult.stage].read(CurationResult), Tables(home)
    shards = outcomes[Tokenized.stage].read(Tokenized).shards if Tokenized.stage in outcomes else []
    findings, rejected = curated.findings, figures.rejections(tables)
    lake = outcomes[LakeIngested.stage].read(LakeIngested) if LakeIngested.stage in outcomes else None
    not_matching = sum(source.not_matching for source in lake.sources.values()) if lake else 0
    # Rows that someone asked to remove are not put on show.
    examples = [each for drops in findings.drops if drops.reason not in rules.ON_REQUEST for each in drops.examples]
    examples += [each for scores in findings.scores.values() for each in (*scores.above, *scores.below)]
    examples += [passage.example for passage in findings.passages] + [cluster.kept for cluster in findings.clusters]
    low = {drops.source: drops.rows for drops in findings.drops if drops.reason == rules.LOW_QUALITY}
    documents, tokens = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for shard in shards:
        documents[shard.source, shard.split] += shard.documents
        tokens[shard.source, shard.split] += shard.tokens

    environment = Environment(
        loader=PackageLoader("lakemill_etl.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"number": "{:,}".format, "short": _short, "visible": lambda text: _UNSEEN.sub("�", text)}
    return environment.get_template("report.html").render(
        name=home.config.name,
        curated=curated,
        findings=findings,
        funnel=figures.funnel(curated.input, rejected.total(), not_matching, Counter(curated.dropped)),
        rejected=rejected.most_common(),
        lake=lake,
        texts=excerpts(tables, examples, _EXCERPT_CHARACTERS),
        score_bins={name: figures.score_bins(each, low.get(name, 0)) for name, each in findings.scores.items()},
        kept_at={name: figures.kept_at(each) for name, each in findings.scores.items()},
        withheld=rules.ON_REQUEST,
        documents=documents,
        tokens=tokens,
        by_metadata=figures.tokens_by_metadata(home, curated.snapshot_id, shards),
        token_lengths=figures.token_lengths(home, shards),
    )


def _short(power: int) -> str:
    """Write 2 to this power briefly, as in 512 or 16K."""
    return f"{1 << power % 10}{' KMGT'[power // 10]}".strip()
