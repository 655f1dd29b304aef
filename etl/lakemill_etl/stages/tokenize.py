"""The `tokenize` stage: `curated` into Megatron shards, for each source and split."""

import logging
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from pydantic import ValidationError

from lakemill.artifacts import FittedTokenizer, Record, Tokenized
from lakemill.hashing import digest
from lakemill.stage import Outcome, StageContext
from lakemill_etl.curation.dataset import Documents
from lakemill_etl.curation.redaction import text_version
from lakemill_etl.spark.jobs import run_each
from lakemill_etl.stages import curate
from lakemill_etl.tokenizing.earlier import SUFFIXES, Written
from lakemill_etl.tokenizing.encoders import Unfaithful
from lakemill_etl.tokenizing.shards import ShardTask, write_shard

log = logging.getLogger(__name__)

VERSION = 2
SHARD_BYTES = 16 << 20  # of text
_MOST_SHARDS = 512  # of one source and split: training maps them all


class _Last(Record):
    """The last tokenization, which the cache remembers."""

    recipe: str  # all but the doc_id that decides a document's tokens
    shards: list[Written] = []
    unfaithful: str | None = None  # why fastokens was not used


def identity(context: StageContext) -> dict[str, Any]:
    return {
        "documents": context.upstream["curate"].content_id,
        "tokenizer": context.upstream["fit_tokenizer"].content_id,
    }


def run(context: StageContext) -> Outcome:
    fitted, memory = context.upstream["fit_tokenizer"], context.home.cache / "shards.json"
    recipe = [VERSION, version("fastokens"), fitted.content_id, text_version(context.config.curate.redact_pii)]
    last = _Last(recipe=digest(recipe))
    with suppress(FileNotFoundError, ValidationError):
        if not context.forced and (stored := _Last.model_validate_json(memory.read_bytes())).recipe == last.recipe:
            last = stored
    groups = curate.documents(context)
    written, unfaithful = _write(context, groups, last)
    if unfaithful:  # one sample is enough to doubt every shard, old or new
        last = _Last(recipe=last.recipe, unfaithful=unfaithful)
        context.attempt.delete()
        written, _ = _write(context, groups, last)
    with suppress(FileNotFoundError):  # the cache may be deleted at any moment
        memory.write_bytes(last.model_copy(update={"shards": written}).model_dump_json().encode())

    shards = [each.shard for each in written]
    reused = sum(not shard.prefix.startswith(context.attempt.uri) for shard in shards)
    summary = f"{sum(shard.tokens for shard in shards):,} tokens in {len(shards)} shards"
    outcome = Outcome.of(
        Tokenized(**fitted.read(FittedTokenizer).model_dump(), shards=shards),
        content_id=digest([fitted.content_id, [(shard.source, shard.split, shard.content_id) for shard in shards]]),
        summary=f"{summary} ({reused} reused)" if reused else summary,
    )
    return outcome.model_copy(update={"details": {"sizes": [each.sizes for each in written]}})


def reuse(context: StageContext, outcome: Outcome) -> bool:
    result = outcome.read(Tokenized)
    if not context.home.locate(result.tokenizer).exists():
        log.info("%s is missing, so tokenizing runs again.", result.tokenizer)
        return False
    attempts = {shard.prefix.rsplit("/", 3)[0] for shard in result.shards}
    stored = {info.uri: info.size for attempt in attempts for info in context.home.locate(attempt).walk()}
    for shard, sizes in zip(result.shards, outcome.details["sizes"], strict=True):
        for suffix, size in zip(SUFFIXES, sizes, strict=True):
            if stored.get(shard.prefix + suffix) != size:
                log.warning("%s%s is missing or cut short, so tokenizing runs again.", shard.prefix, suffix)
                return False
    return True


def _write(context: StageContext, groups: list[Documents], last: _Last) -> tuple[list[Written], str | None]:
    """The shards, unless a task found a reason not to use fastokens."""
    if last.unfaithful:
        log.warning("fastokens %s, so the slower tokenizers does the work.", last.unfaithful)
    tokenizer, locate, tasks = context.upstream["fit_tokenizer"].read(FittedTokenizer), context.home.locate, []
    for group in groups:
        before = [each for each in last.shards if (each.shard.source, each.shard.split) == (group.source, group.split)]
        for index, documents in enumerate(group.divided(_shard_count(group.text_bytes))):
            earlier = [
                (each, [locate(each.shard.prefix + suffix) for suffix in SUFFIXES])
                for each in before
                if each.id_range[0] < documents.ids[1] and documents.ids[0] < each.id_range[1]
            ]
            folder = context.attempt / group.source / f"{group.split}-{index:03}"
            tasks.append(
                ShardTask(documents, tokenizer, locate(tokenizer.tokenizer), folder, not last.unfaithful, earlier)
            )
    results = run_each(context.config.spark, "Tokenizing", write_shard, tasks)
    unfaithful = next((str(result) for result in results if isinstance(result, Unfaithful)), None)
    return [result for result in results if isinstance(result, Written)], unfaithful


def _shard_count(text_bytes: int) -> int:
    """A power of two, so that the shards' bounds seldom move as a source grows."""
    return min(1 << (text_bytes // SHARD_BYTES).bit_length(), _MOST_SHARDS)
