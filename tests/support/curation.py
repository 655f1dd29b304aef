"""Documents for curation's tests, and ways to look at what it did."""

import random
import re
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from lakemill.storage.artifacts import Tokenized
from lakemill_etl.curation.annotators.annotations import Annotations
from support.etl import write_jsonl
from support.pipelines import paragraphs

_SPAM = "buy cheap best casino bonus click here free win now deal offer discount pills online top 24/7 $$$ !!! sale"
_PARAGRAPHS = random.Random(0).sample(paragraphs(), len(paragraphs()))


def prose(number):
    """One of some hundred paragraphs of real English."""
    return _PARAGRAPHS[number]


def spam(number):
    draw = random.Random(number)
    return " ".join(draw.choices(_SPAM.split(), k=draw.randint(30, 60)))


def write_texts(file, texts):
    """Write texts, of which a dict gives the keys too."""
    named = texts if isinstance(texts, dict) else {f"{file.stem}{number}": text for number, text in enumerate(texts)}
    return write_jsonl(file, [{"id": key, "text": text} for key, text in named.items()])


def kept(pipeline):
    return {row["key"]: row["text"] for row in pipeline.rows("curated")}


def reasons(pipeline):
    return {row["key"]: row["reason"] for row in pipeline.rows("dropped")}


@contextmanager
def annotating():
    """Collect the names of the annotators that are given text. It sees only what runs without Spark."""
    names, real = set(), Annotations._annotated

    def noting(self, annotators, *others):
        names.update(type(each).__name__ for each in annotators)
        return real(self, annotators, *others)

    with mock.patch.object(Annotations, "_annotated", noting):
        yield names


def everything(pipeline):
    """All that later stages and users can see of a result."""
    shards = pipeline.outcomes["tokenize"].read(Tokenized).shards
    files = [Path(shard.prefix + suffix).read_bytes() for shard in shards for suffix in (".bin", ".idx", ".ids")]
    findings = re.sub(r"'file': '[^']*'", "", str(pipeline.outcomes["curate"].details["findings"]))
    ids = [pipeline.outcomes[name].content_id for name in ("curate", "fit_tokenizer", "tokenize")]
    return ids, pipeline.rows("curated"), pipeline.rows("dropped"), findings, files
