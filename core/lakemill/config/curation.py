"""How documents are curated and tokenized."""

import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from lakemill.config.section import Count, HubIdOrPath, Place, Positive, Section, Share, Whole, beside_config


def _as_key(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _as_language(value: Any) -> Any:
    return "no" if value is False else value  # YAML reads Norwegian's code as a flag


def _import_path(value: str, info: ValidationInfo) -> str:
    module, _, function = value.rpartition(":")
    if not module or not function.isidentifier():
        raise ValueError("should be module:function or file.py:function")
    file = beside_config(module if module.endswith(".py") else f"{module.replace('.', '/')}.py", info)
    return f"{file}:{function}" if module.endswith(".py") or os.path.isfile(file) else value


class Gopher(Section):
    """The limits of `filters: gopher`. None turns a rule off."""

    min_words: Whole | None = 50
    """The fewest words with a letter or a digit."""
    max_words: Count | None = 100_000
    """The most words with a letter or a digit."""
    min_word_length: Positive | None = 3.0
    """The lowest mean length of those words."""
    max_word_length: Positive | None = 10.0
    """The highest mean length of those words."""
    max_hash_ratio: Share | None = 0.1
    """The most `#` signs for each word."""
    max_ellipsis_ratio: Share | None = 0.1
    """The most ellipses for each word."""
    max_bullet_lines: Share | None = 0.9
    """The largest share of lines that start with `-` or `•`."""
    max_ellipsis_lines: Share | None = 0.3
    """The largest share of lines that end with an ellipsis."""
    min_alphabetic_words: Share | None = 0.8
    """The smallest share of words with a letter."""
    min_stop_words: Whole | None = 2
    """How many different words of `stop_words` must occur."""
    stop_words: list[str] = ["the", "be", "to", "of", "and", "that", "have", "with"]
    """The words that `min_stop_words` looks for."""
    max_duplicate_paragraphs: Share | None = 0.3
    """The largest share of paragraphs that repeat an earlier one."""
    max_duplicate_paragraph_characters: Share | None = 0.2
    """The largest share of characters in paragraphs that repeat an earlier one."""
    max_duplicate_lines: Share | None = 0.3
    """The largest share of lines that repeat an earlier one."""
    max_duplicate_line_characters: Share | None = 0.2
    """The largest share of characters in lines that repeat an earlier one."""
    max_top_2gram: Share | None = 0.2
    """The largest share of characters in the copies of the commonest word 2-gram."""
    max_top_3gram: Share | None = 0.18
    """The largest share of characters in the copies of the commonest word 3-gram."""
    max_top_4gram: Share | None = 0.16
    """The largest share of characters in the copies of the commonest word 4-gram."""
    max_duplicate_5gram: Share | None = 0.15
    """The largest share of characters in word 5-grams that repeat an earlier one."""
    max_duplicate_6gram: Share | None = 0.14
    """The largest share of characters in word 6-grams that repeat an earlier one."""
    max_duplicate_7gram: Share | None = 0.13
    """The largest share of characters in word 7-grams that repeat an earlier one."""
    max_duplicate_8gram: Share | None = 0.12
    """The largest share of characters in word 8-grams that repeat an earlier one."""
    max_duplicate_9gram: Share | None = 0.11
    """The largest share of characters in word 9-grams that repeat an earlier one."""
    max_duplicate_10gram: Share | None = 0.1
    """The largest share of characters in word 10-grams that repeat an earlier one."""


class Curate(Section):
    filters: Literal["none", "default", "gopher"] = "default"
    """The built-in rules: none, [those for clear junk](curation.md#the-default-filter), or
    [Gopher's](curation.md#gopher)."""
    gopher: Gopher = Gopher()
    """The limits of [`filters: gopher`](curation.md#gopher). `null` turns a limit off."""
    languages: list[Annotated[str, BeforeValidator(_as_language)]] = []
    """Keep only these [languages](curation.md#languages), as ISO 639 codes such as `[en, de]`. Empty keeps all."""
    custom_filters: list[Annotated[str, AfterValidator(_import_path)]] = []  # a file's path is absolute once validated
    """[Your own filters](curation.md#your-own-filters), each as `module:function` or `file.py:function`."""
    dedup: Literal["none", "exact", "near"] = "near"
    """Drop documents whose text is equal (`exact`), or also [nearly equal](curation.md#duplicates) (`near`), across all
    sources."""
    redact_pii: bool = False
    """[Replace](curation.md#redaction) e-mail and IP addresses, phone numbers and secret keys."""
    decontaminate: list[Place] = []
    """Files or folders of [evaluation text](curation.md#decontamination). Documents that overlap with it are
    dropped."""
    decontaminate_words: Annotated[Count, Field(ge=3, le=100)] = 13
    """How many words in a row make an overlap."""
    exclude: list[Annotated[str, BeforeValidator(_as_key)]] = []
    """The `doc_id`s or keys of documents to leave out. A key takes the exact copies of its text with it."""
    max_dropped_share: Share | Literal["auto"] = "auto"
    """The stage [stops](curation.md#when-too-much-is-dropped) if a source would lose more of its documents."""
    validation_fraction: Annotated[Share, Field(lt=1)] = 0.02
    """The share of documents that is [held out](curation.md#the-held-out-split)."""


class Tokenizer(Section):
    vocab_size: Annotated[Count, Field(ge=257, le=2_000_000)] = 4096
    """The size of the byte-level BPE to fit, counting the 256 bytes and the end token. A small corpus may yield fewer
    tokens."""
    from_: HubIdOrPath | None = Field(None, alias="from")
    """A Hugging Face id, or a folder or a `tokenizer.json` (local or `s3://`), to use in place of fitting. By default
    `model.from`."""
    sample_megabytes: Positive = 32.0
    """How much of the train split it is fitted on, drawn from each source in proportion."""
    edition: Count = 1
    """Raise it to fit a new tokenizer to the present data. `run --force fit_tokenizer` does the same once."""
