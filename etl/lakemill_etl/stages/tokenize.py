"""The `tokenize` stage: `curated` into Megatron shards, for each source and split."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from typing import Any, ClassVar

from pydantic import ValidationError

from lakemill.errors import UsageError
from lakemill.indexed.format import MASK
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.stage import CachedStage, Erasing, StageContext
from lakemill.storage import Location
from lakemill.storage.artifacts import Curated, FittedTokenizer, Record, Tokenized
from lakemill.storage.hashing import digest
from lakemill.storage.outcome import Outcome
from lakemill.storage.problems import Problem, Survey
from lakemill_etl.curation.dataset import CuratedSlice
from lakemill_etl.curation.redaction import text_version
from lakemill_etl.curation.result import CurationResult, curated_documents
from lakemill_etl.erasure.shards import erase_from_shards
from lakemill_etl.spark.jobs import run_each
from lakemill_etl.tokenizing import loss
from lakemill_etl.tokenizing.conversations import why_refused
from lakemill_etl.tokenizing.earlier import SUFFIXES, WrittenShard
from lakemill_etl.tokenizing.encoders import FastokensMismatch
from lakemill_etl.tokenizing.folder import TokenizerFiles
from lakemill_etl.tokenizing.shards import ShardTask, write_shard

log = logging.getLogger(__name__)

SHARD_BYTES = 16 << 20  # of text
_MOST_SHARDS = 512  # of one source and split: training maps them all


class TokenizingResult(Tokenized):
    internal: ClassVar[tuple[str, ...]] = ("sizes",)

    sizes: list[list[int]]  # of each shard's files, in the order of SUFFIXES
    lost: dict[str, loss.LostText] = {}  # by source: the text that the tokenizer cannot give back
    warnings: list[str] = []


class _LastTokenization(Record):
    """What the cache remembers of the last tokenization, so that the next can reuse its tokens."""

    recipe: str  # all but its key that decides a document's tokens
    shards: list[WrittenShard] = []
    unfaithful: str | None = None  # why fastokens was not used


class Tokenize(CachedStage[None]):
    artifact = TokenizingResult
    version = 2
    gc_kind = "shards"

    def identity(self, context: StageContext[None]) -> dict[str, Any]:
        return {
            "documents": context.content_id(Curated),
            "tokenizer": context.content_id(FittedTokenizer),
            **({"chat": chat} if (chat := context.config.chat_sources) else {}),
        }

    def run(self, context: StageContext[None]) -> Outcome:
        tokenizer_id, memory = context.content_id(FittedTokenizer), context.home.cache / "shards.json"
        recipe = [self.version, version("fastokens"), tokenizer_id, text_version(context.config.curate.redact_pii)]
        last = _LastTokenization(recipe=digest(recipe))
        with suppress(FileNotFoundError, ValidationError):
            stored = None if context.forced else _LastTokenization.model_validate_json(memory.read_bytes())
            if stored and stored.recipe == last.recipe:
                last = stored
        groups = curated_documents(context.home, context.result(CurationResult))
        lost = loss.measure(context.home.locate(context.result(FittedTokenizer).tokenizer).read_bytes(), groups)
        warnings = loss.check(lost, context.config.tokenizer.max_lost_share)
        written, unfaithful = _write(context, groups, last)
        if unfaithful:  # one sample is enough to doubt every shard, old or new
            last = _LastTokenization(recipe=last.recipe, unfaithful=unfaithful)
            context.attempt.delete()
            written, _ = _write(context, groups, last)
        warnings += _refusals(context, groups, written)
        for warning in warnings:
            log.warning("%s", warning)
        if context.variant is None:
            with suppress(FileNotFoundError):  # the cache may be deleted at any moment
                memory.write_bytes(last.model_copy(update={"shards": written}).model_dump_json().encode())

        shards = [each.shard for each in written]
        reused = sum(not shard.prefix.startswith(context.attempt.uri) for shard in shards)
        summary = f"{sum(shard.tokens for shard in shards):,} tokens in {len(shards)} shards"
        sizes, tokenizer = [each.sizes for each in written], context.result(FittedTokenizer).model_dump()
        return Outcome.of(
            TokenizingResult(**tokenizer, shards=shards, sizes=sizes, lost=lost, warnings=warnings),
            content_id=digest([tokenizer_id, [shard.identity for shard in shards]]),
            summary=f"{summary} ({reused} reused)" if reused else summary,
        )

    def reuse(self, context: StageContext[None], outcome: Outcome) -> bool:
        result = outcome.read(TokenizingResult)
        loss.check(result.lost, context.config.tokenizer.max_lost_share)  # the limit may have been lowered
        if not context.home.locate(result.tokenizer).exists():
            log.info("%s is missing, so tokenizing runs again.", result.tokenizer)
            return False
        attempts = {shard.prefix.rsplit("/", 3)[0] for shard in result.shards}
        stored = {info.uri: info.size for attempt in attempts for info in context.home.locate(attempt).walk()}
        for shard, sizes in zip(result.shards, result.sizes, strict=True):
            for suffix, size in [*zip(SUFFIXES, sizes, strict=True), *[(MASK, shard.tokens)] * bool(shard.mask_id)]:
                if stored.get(shard.prefix + suffix) != size:
                    log.warning("%s%s is missing or cut short, so tokenizing runs again.", shard.prefix, suffix)
                    return False
        return True

    def problems(self, stored: StoredResults, survey: Survey) -> Iterator[Problem]:
        from lakemill_etl.integrity import shards

        return shards.problems(stored, survey)

    def bulk(self, part: Location) -> Iterator[Location]:
        """Yield the token files: lineage needs only each document's id and length."""
        return (part.at(file.uri) for file in part.walk() if file.uri.endswith((".bin", MASK)))

    def erase(self, stored: StoredResults, erasing: Erasing) -> None:
        erase_from_shards(stored, erasing.doc_ids)


def _write(
    context: StageContext[None], groups: list[CuratedSlice], last: _LastTokenization
) -> tuple[list[WrittenShard], str | None]:
    """Write the shards. Also returns a reason not to use fastokens, if a task found one."""
    if last.unfaithful:
        log.warning("fastokens %s, so the slower tokenizers does the work.", last.unfaithful)
    tokenizer, locate, tasks = context.result(FittedTokenizer), context.home.locate, []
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
    unfaithful = next((str(result) for result in results if isinstance(result, FastokensMismatch)), None)
    return [result for result in results if isinstance(result, WrittenShard)], unfaithful


def _refusals(context: StageContext[None], groups: list[CuratedSlice], written: list[WrittenShard]) -> Iterator[str]:
    """Word what the chat template refused of each source. If that is all of it, raise."""
    for source in dict.fromkeys(each.shard.source for each in written if each.refused):
        own = [each for each in written if each.shard.source == source]
        split, doc_id = next((each.shard.split, each.first_refused) for each in own if each.first_refused)
        group = next(each for each in groups if (each.source, each.split) == (source, split))
        transcript = next(replace(group, ids=(doc_id, f"{doc_id}0")).read())["text"][0].as_py()
        cause = why_refused(
            TokenizerFiles.read(context.home.locate(context.result(FittedTokenizer).tokenizer)), transcript
        )
        refused, total = sum(each.refused for each in own), sum(each.shard.documents for each in own)
        problem = (
            f'The chat template refuses {refused:,} of the {total:,} conversations of source "{source}", such as '
            f"{doc_id} ({cause}), so no model learns from them. Correct the rows, or set tokenizer.chat_template."
        )
        if refused == total:
            raise UsageError(problem)
        yield problem


def _shard_count(text_bytes: int) -> int:
    """Choose a power of two, so that the shards' bounds seldom move as a source grows."""
    return min(1 << (text_bytes // SHARD_BYTES).bit_length(), _MOST_SHARDS)
