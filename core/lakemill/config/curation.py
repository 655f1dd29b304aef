"""How documents are curated and tokenized."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lakemill.config.section import Count, HubIdOrPath, Positive, Section, Share


def _only(*supported: Any, remedy: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if value not in supported:
            raise ValueError(f"is not supported in this version; {remedy}")
        return value

    return BeforeValidator(check)


class Curate(Section):
    filters: Annotated[Literal["none"], _only("none", remedy="use none")] = "none"
    dedup: Annotated[Literal["none", "exact"], _only("none", "exact", remedy="use exact or none")] = "exact"
    redact_pii: Annotated[bool, _only(False, remedy="use false")] = False
    decontaminate: Annotated[list[str], _only([], remedy="leave it empty")] = []
    validation_fraction: Annotated[Share, Field(lt=1)] = 0.02


class Tokenizer(Section):
    vocab_size: Annotated[Count, Field(ge=257, le=2_000_000)] = 4096  # 256 bytes and the end token come first
    from_: HubIdOrPath | None = Field(None, alias="from")
    sample_megabytes: Positive = 32.0
    edition: Count = 1  # raise it to fit a new tokenizer to the present data
