"""Where documents come from, and the catalog that they land in."""

from typing import Any, Literal, Self

from pydantic import model_validator

from lakemill.config.section import Name, Place, Positive, Section


class Kafka(Section):
    bootstrap_servers: str | list[str]
    topic: str
    client: dict[str, Any] = {}


class Source(Section):
    name: Name
    path: Place | None = None
    kafka: Kafka | None = None
    indexed: Place | None = None  # the prefix of existing .bin/.idx files: they go straight to training
    text_field: str = "text"
    id_field: str | None = None
    weight: Positive | None = None  # a source's share of the samples; by default, its share of the tokens
    on_delete: Literal["keep", "drop"] = "keep"

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.path, self.kafka, self.indexed)) != 1:
            raise ValueError("needs exactly one of path, kafka and indexed")
        return self


class Ingest(Section):
    pass


class Catalog(Section):
    pass


class Spark(Section):
    pass
