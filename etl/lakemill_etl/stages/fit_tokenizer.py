"""The `fit_tokenizer` stage. Its identity leaves out the data, so a tokenizer stays as documents arrive."""

import logging
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from tokenizers import Tokenizer

from lakemill.chat.encoding import opening_ids
from lakemill.chat.transcript import TURN_MARK
from lakemill.config import Config
from lakemill.errors import LakemillError, UsageError
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.stage import CachedStage, StageContext
from lakemill.progress import progress
from lakemill.storage.artifacts import FittedTokenizer
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome
from lakemill.storage.problems import Problem, Survey
from lakemill_etl.curation.dataset import CuratedSlice
from lakemill_etl.curation.result import CurationResult, curated_documents
from lakemill_etl.readers.rows import MEGABYTE
from lakemill_etl.tokenizing import conversations
from lakemill_etl.tokenizing.folder import TokenizerFiles, fit
from lakemill_etl.tokenizing.pretrained import configured

log = logging.getLogger(__name__)

_SAMPLED_CHARACTERS = 200_000  # of one document, so that no single one shapes the vocabulary
_LONG_RUN = re.compile(r"(?<!\S)\S{1000,}+|(?<!\s)\s{1000,}+")


class TokenizerResult(FittedTokenizer):
    internal: ClassVar[tuple[str, ...]] = ("inherited",)

    inherited: bool  # from the parent model


class FitTokenizer(CachedStage[str | None]):
    artifact = TokenizerResult
    version = 1
    needs_champion = True  # a continued model keeps its parent's tokenizer

    def pin(self, home: Home) -> str | None:
        """Return the content id of the configured tokenizer, if there is one."""
        config = home.config
        if given := configured(config):
            if config.chat_sources:
                conversations.check_template(given, _name(config), config.chat_sources[0])
            return given.content_id
        if all(source.indexed for source in home.config.sources):
            raise UsageError(
                "Indexed sources hold no text to fit a tokenizer on. Set tokenizer.from to the one they used."
            )
        return None

    def warnings(self, home: Home, pinned: str | None) -> list[str]:
        given = configured(home.config) if home.config.chat_sources else None
        return list(conversations.template_warnings(given, _name(home.config))) if given else []

    def identity(self, context: StageContext[str | None]) -> dict[str, Any]:
        # A parent's tokenizer was stored under the parent's settings.
        recipe = context.parent.recipe if context.parent else context.config.recipe()
        if recipe["tokenizer"].get("from") or recipe["model"].get("from"):
            return {"tokenizer.from": _inherited(context).content_id if context.parent else context.pinned}
        return {"tokenizer": recipe["tokenizer"]}

    def identity_apart(self, context: StageContext[str | None]) -> str | None:
        """Keep what a variant fits or inherits to itself: production would go on with it, whatever its data."""
        if context.parent:
            return _inherited(context).content_id
        return context.content_id(CurationResult) if context.pinned is None else None

    def run(self, context: StageContext[str | None]) -> Outcome:
        settings = context.config.tokenizer
        files = _inherited(context) if context.parent else configured(context.config)
        verb = "kept from the champion" if context.parent else "taken"
        if files is None:
            curated = curated_documents(context.home, context.result(CurationResult))
            train = [group for group in curated if group.split == "train"]
            sample = _sample(train, settings.sample_megabytes * MEGABYTE)
            files, verb = fit(sample, settings.vocab_size, chat=bool(context.config.chat_sources)), "fitted"
        elif not context.parent and files.content_id != context.pinned:
            raise LakemillError("The configured tokenizer changed after this run began. Start a new run.")
        elif context.parent and context.config.chat_sources:
            conversations.check_template(files, f"version {context.parent.version}", context.config.chat_sources[0])
        tokenizer = Tokenizer.from_buffer(files.model)
        result = TokenizerResult(
            tokenizer=files.write(context.attempt / "tokenizer").uri,
            eod_id=tokenizer.token_to_id(files.end_token),
            vocab_size=max(tokenizer.get_vocab().values()) + 1,
            opening_ids=opening_ids(tokenizer),
            turn_end_id=conversations.turn_end(files),
            inherited=context.parent is not None,
        )
        if verb == "fitted" and result.vocab_size < settings.vocab_size:
            log.info("The text yields only %d of the %d tokens asked for.", result.vocab_size, settings.vocab_size)
        return Outcome.of(result, content_id=files.content_id, summary=f"{result.vocab_size:,} tokens, {verb}")

    def problems(self, stored: StoredResults, survey: Survey) -> Iterator[Problem]:
        from lakemill_etl.integrity import tokenizers

        return tokenizers.problems(stored, survey)

    def reuse(self, context: StageContext[str | None], outcome: Outcome) -> bool:
        result = outcome.read(TokenizerResult)
        if context.parent:
            if outcome.content_id != _inherited(context).content_id:
                return False
        elif result.inherited and context.pinned is None:  # it may not be what these settings would fit
            return False
        file = context.home.locate(result.tokenizer)
        try:
            if TokenizerFiles.read(file).content_id == outcome.content_id:
                return True
        except (FileNotFoundError, ValueError, KeyError, AttributeError):  # the others, if its config is damaged
            pass
        log.warning("%s is missing or has been changed, so the tokenizer is made again.", file)
        return False


def _name(config: Config) -> str:
    return config.tokenizer.from_ or config.model.from_ or "the tokenizer"


def _inherited(context: StageContext[str | None]) -> TokenizerFiles:
    """Give the parent's tokenizer, or the configured one if that has the same ids: it may have gained a template."""
    theirs = _of_parent(context)
    if context.pinned in (None, theirs.content_id):
        return theirs
    given = configured(context.config)
    return given if given and given.content_id == context.pinned and given.has_ids_of(theirs) else theirs


def _of_parent(context: StageContext[str | None]) -> TokenizerFiles:
    assert context.parent
    for file in (context.parent.data.tokenizer, f"{context.parent.export}/tokenizer.json"):
        try:
            return TokenizerFiles.read(context.home.locate(file))
        except FileNotFoundError:
            continue
    raise LakemillError(
        f"The tokenizer of version {context.parent.version}, {context.parent.data.tokenizer}, is gone. "
        "Restore it, or set retrain.mode to scratch."
    )


def _sample(groups: list[CuratedSlice], budget: float) -> Iterator[str]:
    """Draw text from each source in proportion. Ids are hashes, so taking the lowest ones is a fair draw."""
    total = sum(group.text_bytes for group in groups)
    with progress("Fitting the tokenizer", len(groups)) as report:
        for index, group in enumerate(groups):
            left = budget * group.text_bytes / total
            for text in (text for rows in group.read() for text in rows["text"].to_pylist()):
                text = text[:_SAMPLED_CHARACTERS]
                text = text.replace(TURN_MARK, "\n") if group.is_chat else text  # the roles' names get tokens too
                # Merging slows with the length of a word, and some text has no spaces.
                yield _LONG_RUN.sub(lambda run: "\n".join(re.findall(r"\S{1,1000}", run[0])) or " ", text)
                if (left := left - len(text.encode())) <= 0:
                    break
            report(index + 1, "sources")
