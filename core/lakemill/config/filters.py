"""The limits of the built-in filters, the URL blocklist and boilerplate removal."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from lakemill.config.section import Count, Place, Positive, Section, Share, Whole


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


class Fineweb(Section):
    """The limits of `filters: fineweb`. None turns a rule off."""

    max_lorem_ipsum: Whole | None = 0
    """The most lines with "lorem ipsum"."""
    max_curly_brackets: Whole | None = 0
    """The most lines with a `{`."""
    min_sentences: Whole | None = 5
    """The fewest sentences."""
    min_punctuated_lines: Share | None = 0.12
    """The smallest share of lines that end as a sentence does."""
    max_short_lines: Share | None = 0.67
    """The largest share of lines of up to 30 characters."""
    max_duplicate_line_characters: Share | None = 0.01
    """The largest share of characters in lines that repeat an earlier one."""
    max_newline_ratio: Share | None = 0.3
    """The most line breaks for each word."""


class UrlBlocklist(Section):
    urls: list[Annotated[str, Field(min_length=1)]] = []
    """Domains, which block their subdomains too, and addresses, which block all that lies below them."""
    files: list[Place] = []
    """Files with one such entry a line, local or `s3://`. A hosts file will do."""
    field: Annotated[str, Field(min_length=1)] = "url"
    """The `metadata` field that holds a document's address."""

    @model_validator(mode="after")
    def _has_entries(self) -> Self:
        if not self.urls and not self.files:
            raise ValueError("needs urls or files")
        return self


class Boilerplate(Section):
    min_documents: Annotated[Count, Field(ge=2, le=100_000)] = 10
    """How many different documents must repeat a passage for it to go."""
    min_characters: Count = 30
    """The shortest passage that goes. A Chinese, Japanese or Korean character counts twice."""
