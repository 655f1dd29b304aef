"""Where documents come from, and the catalog that they land in."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lakemill.config.section import Count, Name, Place, Positive, Section, Share

Format = Literal["auto", "jsonl", "json", "csv", "tsv", "parquet", "text", "lines", "html"]


def _encoding(value: str) -> str:
    try:
        if value != "auto":
            "".encode(value)
    except (LookupError, ValueError):
        raise ValueError("should be auto or the name of an encoding, such as utf-8, cp1251 or shift_jis") from None
    return value


def _delimiter(value: str) -> str:
    value = "\t" if value in ("\\t", "tab") else value
    if value != "auto" and (len(value) != 1 or value in '"\r\n'):
        raise ValueError('should be auto, tab or one character, such as ";"')
    return value


def _topic(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", value):
        raise ValueError('should be the name of one topic: letters, digits, ".", "_" and "-"')
    return value


def _table(value: str) -> str:
    if not re.fullmatch(r"[^.]+(\.[^.]+)+", value):
        raise ValueError("should be namespace.table")
    return value


def _master(value: str) -> str:
    if not re.fullmatch(r"local(\[(\*|[1-9]\d*)(,\d+)?\])?|yarn|(spark|k8s)://.+", value):
        raise ValueError("should be local[*], local[N], spark://HOST:PORT, yarn or k8s://URL")
    return value


def _as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool | int | float) else value


Text = Annotated[str, Field(min_length=1)]
Properties = dict[str, Annotated[str, BeforeValidator(_as_text)]]


class Catalog(Section):
    type: Literal["sqlite", "postgres", "glue", "rest"] = "sqlite"
    uri: Text | None = None
    properties: Properties = {}

    @model_validator(mode="after")
    def _uri_fits_type(self) -> Self:
        starts = {"sqlite": "sqlite:////", "postgres": "postgres", "glue": "http", "rest": "http"}[self.type]
        if self.uri is None and self.type in ("postgres", "rest"):
            raise ValueError(f"of type {self.type} needs a uri")
        if self.uri is not None and not self.uri.startswith(starts):
            raise ValueError(f'of type {self.type} needs a uri that starts with "{starts}"; set type to match the uri')
        return self


class Kafka(Section):
    bootstrap_servers: Text | Annotated[list[Text], Field(min_length=1)]
    topic: Annotated[str, AfterValidator(_topic)]
    value: Literal["json", "text"] = "json"
    keyed: bool = True  # a message replaces the earlier ones with its key
    group: Text | None = None
    on_data_loss: Literal["stop", "continue"] = "stop"
    timeout_seconds: Positive = 15.0
    client: dict[str, Any] = {}


class Iceberg(Section):
    table: Annotated[str, AfterValidator(_table)]
    catalog: Catalog | None = None  # by default, the pipeline's
    catalog_name: Text = "lakemill"  # SQL catalogs keep tables under this name


class Source(Section):
    name: Name
    path: Place | None = None
    kafka: Kafka | None = None
    iceberg: Iceberg | None = None
    indexed: Place | None = None  # the prefix of existing .bin/.idx files: they go straight to training
    text_field: Text = "text"
    id_field: Text | None = None
    weight: Positive | None = None  # a source's share of the samples; by default, its share of the tokens
    format: Format = "auto"
    encoding: Annotated[str, AfterValidator(_encoding)] = "auto"
    delimiter: Annotated[str, AfterValidator(_delimiter)] = "auto"
    exclude: list[Text] = []
    on_delete: Literal["keep", "drop"] = "keep"

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.path, self.kafka, self.iceberg, self.indexed)) != 1:
            raise ValueError("needs exactly one of path, kafka, iceberg and indexed")
        for key in ("format", "encoding", "delimiter", "exclude", "on_delete"):
            if self.path is None and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"sets {key}, which applies only to a source with a path")
        return self


class Ingest(Section):
    max_rejected_share: Share | Literal["auto"] = "auto"
    max_document_megabytes: Annotated[Positive, Field(le=256)] = 16.0
    max_nesting: Annotated[Count, Field(le=800)] = 500
    max_expansion: Count = 250
    commit_megabytes: Annotated[Positive, Field(le=1024)] = 64.0
    commit_seconds: Positive = 10.0


class Spark(Section):
    master: Annotated[str, AfterValidator(_master)] = "local[*]"
    conf: Properties = {}
