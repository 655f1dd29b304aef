"""How documents are curated and tokenized."""

from typing import Literal

from pydantic import Field

from lakemill.config.section import Count, HubIdOrPath, Section, Share


class Curate(Section):
    filters: Literal["none"] = "none"
    dedup: Literal["none", "exact"] = "exact"
    validation_fraction: Share = 0.02


class Tokenizer(Section):
    vocab_size: Count = 4096
    from_: HubIdOrPath | None = Field(None, alias="from")
