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
    max_words: Count | None = 100_000
    min_word_length: Positive | None = 3.0
    max_word_length: Positive | None = 10.0
    max_hash_ratio: Share | None = 0.1
    max_ellipsis_ratio: Share | None = 0.1
    max_bullet_lines: Share | None = 0.9
    max_ellipsis_lines: Share | None = 0.3
    min_alphabetic_words: Share | None = 0.8
    min_stop_words: Whole | None = 2
    stop_words: list[str] = ["the", "be", "to", "of", "and", "that", "have", "with"]
    max_duplicate_paragraphs: Share | None = 0.3
    max_duplicate_paragraph_characters: Share | None = 0.2
    max_duplicate_lines: Share | None = 0.3
    max_duplicate_line_characters: Share | None = 0.2
    max_top_2gram: Share | None = 0.2
    max_top_3gram: Share | None = 0.18
    max_top_4gram: Share | None = 0.16
    max_duplicate_5gram: Share | None = 0.15
    max_duplicate_6gram: Share | None = 0.14
    max_duplicate_7gram: Share | None = 0.13
    max_duplicate_8gram: Share | None = 0.12
    max_duplicate_9gram: Share | None = 0.11
    max_duplicate_10gram: Share | None = 0.1


class Curate(Section):
    filters: Literal["none", "default", "gopher"] = "default"
    gopher: Gopher = Gopher()
    languages: list[Annotated[str, BeforeValidator(_as_language)]] = []
    custom_filters: list[Annotated[str, AfterValidator(_import_path)]] = []  # a file's path is absolute once validated
    dedup: Literal["none", "exact", "near"] = "near"
    redact_pii: bool = False
    decontaminate: list[Place] = []
    decontaminate_words: Annotated[Count, Field(ge=3, le=100)] = 13
    exclude: list[Annotated[str, BeforeValidator(_as_key)]] = []  # doc_ids or keys
    max_dropped_share: Share | Literal["auto"] = "auto"
    validation_fraction: Annotated[Share, Field(lt=1)] = 0.02


class Tokenizer(Section):
    vocab_size: Annotated[Count, Field(ge=257, le=2_000_000)] = 4096  # 256 bytes and the end token come first
    from_: HubIdOrPath | None = Field(None, alias="from")
    sample_megabytes: Positive = 32.0
    edition: Count = 1  # raise it to fit a new tokenizer to the present data
