"""The `tokenize` stage: `curated` into Megatron shards, for each source and split."""

import logging
from typing import Any

from lakemill.artifacts import FittedTokenizer, Tokenized
from lakemill.hashing import digest
from lakemill.stage import Outcome, StageContext
from lakemill_etl.spark.jobs import run_each
from lakemill_etl.stages import curate
from lakemill_etl.tokenizing.shards import SUFFIXES, ShardTask, write_shard

log = logging.getLogger(__name__)

VERSION = 1
SHARD_BYTES = 8 << 20  # of text
_MOST_SHARDS = 512  # of one source and split: training maps them all


def identity(context: StageContext) -> dict[str, Any]:
    return {
        "documents": context.upstream["curate"].content_id,
        "tokenizer": context.upstream["fit_tokenizer"].content_id,
    }


def run(context: StageContext) -> Outcome:
    fitted = context.upstream["fit_tokenizer"]
    tokenizer = fitted.read(FittedTokenizer)
    file = context.home.locate(tokenizer.tokenizer)
    ranges = [
        (index, documents)
        for group in curate.documents(context)
        for index, documents in enumerate(group.divided(_shard_count(group.text_bytes)))
    ]
    tasks = [
        ShardTask(documents, tokenizer, file, context.attempt / documents.source / f"{documents.split}-{index:03}")
        for index, documents in ranges
    ]
    written = [
        result for result in run_each(context.config.spark, "Tokenizing", write_shard, tasks) if result[0].tokens
    ]
    shards = [shard for shard, _ in written]
    outcome = Outcome.of(
        Tokenized(**tokenizer.model_dump(), shards=shards),
        content_id=digest([fitted.content_id, [(shard.source, shard.split, shard.content_id) for shard in shards]]),
        summary=f"{sum(shard.tokens for shard in shards):,} tokens in {len(shards)} shards",
    )
    return outcome.model_copy(update={"details": {"sizes": [sizes for _, sizes in written]}})


def reuse(context: StageContext, outcome: Outcome) -> bool:
    result = outcome.read(Tokenized)
    if not context.home.locate(result.tokenizer).exists():
        log.info("%s is missing, so tokenizing runs again.", result.tokenizer)
        return False
    if not result.shards:
        return True
    attempt = context.home.locate(result.shards[0].prefix.rsplit("/", 3)[0])
    stored = {info.uri: info.size for info in attempt.walk()}
    for shard, sizes in zip(result.shards, outcome.details["sizes"], strict=True):
        for suffix, size in zip(SUFFIXES, sizes, strict=True):
            if stored.get(shard.prefix + suffix) != size:
                log.warning("%s%s is missing or cut short, so tokenizing runs again.", shard.prefix, suffix)
                return False
    return True


def _shard_count(text_bytes: int) -> int:
    """A power of two, so that the shards' bounds seldom move as a source grows."""
    return min(1 << (text_bytes // SHARD_BYTES).bit_length(), _MOST_SHARDS)
